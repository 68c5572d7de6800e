"""The CUDA driver: calls that torch does not offer, or that cost less than torch's."""

import ctypes
import sys
from collections.abc import Callable
from typing import Any

_RELAXED = 2
_NON_BLOCKING = 1
_NOT_SUPPORTED = 801


def load_library() -> Any:
    """The driver's library, or None. Ask only once torch has loaded it. Its calls keep the GIL."""
    try:
        return ctypes.PyDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None


class Driver:
    def __init__(self, library: Any) -> None:
        self._library = library
        self.record_event = self.function("cuEventRecord")
        # The second version looks for no faults, and so takes a fifth of the time.
        self.elapsed_time = self.function("cuEventElapsedTime_v2", "cuEventElapsedTime")
        self._stream_is_capturing = self.function("cuStreamIsCapturing")

    def function(self, *names: str) -> Callable[..., int]:
        """The first of these that the driver has, else one that always fails. Success is 0."""
        for name in names:
            if call := getattr(self._library, name, None):
                return call  # type: ignore[no-any-return]
        return lambda *_: _NOT_SUPPORTED

    def relax_this_thread(self) -> bool:
        """Let this thread query events without destroying another thread's graph capture."""
        mode = ctypes.pointer(ctypes.c_int(_RELAXED))
        return self._succeeds("cuThreadExchangeStreamCaptureMode", mode)

    def is_capturing(self, stream: ctypes.c_void_p) -> bool | None:
        """Whether a stream, current or not, is being captured into a graph. None if unknown."""
        status = ctypes.c_int()
        if self._stream_is_capturing(stream, ctypes.pointer(status)):
            return None
        return bool(status.value)

    def new_stream(self, index: int) -> int | None:
        """A stream on a device that is in use. One from torch's pool could be the program's too."""
        device, context, handle = ctypes.c_int(), ctypes.c_void_p(), ctypes.c_void_p()
        is_made = (
            self._succeeds("cuDeviceGet", ctypes.pointer(device), index)
            and self._succeeds("cuDevicePrimaryCtxRetain", ctypes.pointer(context), device)
            and self._succeeds("cuCtxSetCurrent", context)
            and self._succeeds("cuStreamCreate", ctypes.pointer(handle), _NON_BLOCKING)
        )
        return handle.value if is_made else None

    def _succeeds(self, name: str, *arguments: object) -> bool:
        return self.function(name)(*arguments) == 0

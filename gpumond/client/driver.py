"""The few calls into the CUDA driver that torch does not offer."""

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import Any

_RELAXED = 2
_NON_BLOCKING = 1
_NOT_READY = 600


@functools.cache
def library() -> Any:
    """The driver, or None. Ask only once torch has loaded it. These calls keep the GIL."""
    try:
        return ctypes.PyDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None


def _succeeds(name: str, *arguments: object) -> bool:
    function = getattr(library(), name, None)
    return function is not None and function(*arguments) == 0


def relax_this_thread() -> bool:
    """Let this thread query events without destroying another thread's graph capture."""
    return _succeeds("cuThreadExchangeStreamCaptureMode", ctypes.pointer(ctypes.c_int(_RELAXED)))


def is_capturing(stream_handle: int) -> bool | None:
    """Whether a stream, current or not, is being captured into a graph. None if unknown."""
    status = ctypes.c_int()
    known = _succeeds("cuStreamIsCapturing", ctypes.c_void_p(stream_handle), ctypes.pointer(status))
    return bool(status.value) if known else None


def stopwatch() -> Callable[[Any, Any], float | None]:
    """Gives the ms between two events, or None until the GPU has reached both. For one thread.

    It is one call, where torch makes several and costs up to four times as much on our thread.
    """
    elapsed_time = getattr(library(), "cuEventElapsedTime", None)
    if elapsed_time is None:
        return _between_by_torch
    elapsed_time.argtypes = [ctypes.c_void_p] * 3
    result = ctypes.c_float()
    address = ctypes.addressof(result)

    def between(start: Any, end: Any) -> float | None:
        status = elapsed_time(address, start.cuda_event, end.cuda_event)
        if not status:
            return result.value
        return None if status == _NOT_READY else _between_by_torch(start, end)  # raises

    return between


def _between_by_torch(start: Any, end: Any) -> float | None:
    return start.elapsed_time(end) if end.query() else None


def new_stream(index: int) -> int | None:
    """A stream on a device that is in use. One from torch's pool could be the program's too."""
    device, context, handle = ctypes.c_int(), ctypes.c_void_p(), ctypes.c_void_p()
    made = (
        _succeeds("cuDeviceGet", ctypes.pointer(device), index)
        and _succeeds("cuDevicePrimaryCtxRetain", ctypes.pointer(context), device)
        and _succeeds("cuCtxSetCurrent", context)
        and _succeeds("cuStreamCreate", ctypes.pointer(handle), _NON_BLOCKING)
    )
    return handle.value if made else None

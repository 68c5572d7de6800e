"""The way to the CUDA driver, and the few calls into it that torch does not offer."""

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import Any

_RELAXED = 2
_NON_BLOCKING = 1
_NOT_SUPPORTED = 801


@functools.cache
def library() -> Any:
    """The driver, or None. Ask only once torch has loaded it. These calls keep the GIL."""
    try:
        return ctypes.PyDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None


def function(*names: str) -> Callable[..., int]:
    """The first of these that the driver has, else one that always fails. Success is 0."""
    for name in names:
        if call := getattr(library(), name, None):
            return call  # type: ignore[no-any-return]
    return lambda *_: _NOT_SUPPORTED


def _succeeds(name: str, *arguments: object) -> bool:
    return function(name)(*arguments) == 0


def relax_this_thread() -> bool:
    """Let this thread query events without destroying another thread's graph capture."""
    return _succeeds("cuThreadExchangeStreamCaptureMode", ctypes.pointer(ctypes.c_int(_RELAXED)))


def is_capturing(stream: ctypes.c_void_p) -> bool | None:
    """Whether a stream, current or not, is being captured into a graph. None if unknown."""
    status = ctypes.c_int()
    known = _succeeds("cuStreamIsCapturing", stream, ctypes.pointer(status))
    return bool(status.value) if known else None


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

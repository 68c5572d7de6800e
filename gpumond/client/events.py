"""CUDA events, made by torch and then used through the driver, which costs less."""

import ctypes
from collections.abc import Callable
from typing import Any

from gpumond.client import driver


class Event(ctypes.c_void_p):
    """The driver's handle of `original`, a torch event. Whatever the driver refuses, that does."""

    __slots__ = ("original",)

    def __init__(self, original: Any, stream: Any) -> None:
        original.record(stream)  # torch creates the event only now
        super().__init__(original.cuda_event)
        self.original = original

    def ms_until(self, end: "Event") -> float | None:
        """None until the GPU has reached both. After a fault on the GPU, it raises."""
        return self.original.elapsed_time(end.original) if end.original.query() else None


def stopwatch() -> Callable[[Event, Event], float | None]:
    """A quicker `Event.ms_until`, for one thread.

    The second version of the call looks for no faults, and so takes a fifth of the time.
    """
    elapsed_time = driver.function("cuEventElapsedTime_v2", "cuEventElapsedTime")
    result = ctypes.c_float()
    place = ctypes.byref(result)

    def between(start: Event, end: Event) -> float | None:
        return start.ms_until(end) if elapsed_time(place, start, end) else result.value

    return between

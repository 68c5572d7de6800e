"""The GPUs and streams that regions are timed on. Nothing here initialises CUDA or waits."""

import ctypes
import os
from typing import TYPE_CHECKING, Any

from gpumond.client import driver
from gpumond.client.events import Event
from gpumond.client.torch_calls import CudaCalls, cuda_in_use
from gpumond.model.errors import SettingError

if TYPE_CHECKING:
    from gpumond.client.spans import Span

MIB = 2**20
HOST = -1
"""In place of a device's index: time the host only."""


def device_index(device: object) -> int | None:
    """The index that an int, a name or a torch.device gives; None for the current GPU."""
    kind, _, index = (f"cuda:{device}" if isinstance(device, int) else str(device)).partition(":")
    if kind == "cuda" and (not index or index.isdecimal()):
        return int(index) if index else None
    if kind in ("cpu", "mps", "meta", "xpu"):
        return HOST
    raise SettingError(f'device={device!r} is not a device. Give one such as 1, "cuda:1" or "cpu".')


class Gpu:
    """A device that the program already uses, and its idle events."""

    def __init__(self, calls: CudaCalls, index: int) -> None:
        properties = calls.cuda.get_device_properties(index)
        uuid = getattr(properties, "uuid", None)
        self.calls = calls
        self.index = index
        self.name: str = properties.name
        self.uuid = None if uuid is None else "GPU-" + str(uuid).lower().removeprefix("gpu-")
        self.memory_mib: float = properties.total_memory / MIB
        self.number = _physical_number(index)
        self.idle_events: list[Event] = []


def _physical_number(index: int) -> int:
    """nvidia-smi's number for a device, as far as CUDA_VISIBLE_DEVICES tells."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    entry = visible[index].strip() if index < len(visible) else ""
    return int(entry) if entry.isdecimal() else index


class Lane:
    """One stream, and the spans that are open on it."""

    __slots__ = ("_handle", "_idle_events", "_record", "gpu", "open", "stream")

    def __init__(self, gpu: Gpu, stream: Any) -> None:
        self.gpu = gpu
        self.stream = stream
        self.open: list[Span] = []
        self._handle = ctypes.c_void_p(stream.cuda_stream)
        self._idle_events = gpu.idle_events
        self._record = driver.function("cuEventRecord")

    def mark(self) -> Event | None:
        """Record an event; None during a graph capture, where it would join the graph."""
        if self._handle and self._is_capturing():  # the default stream is never captured
            return None
        try:
            event = self._idle_events.pop()
        except IndexError:
            return Event(self.gpu.calls.new_event(), self.stream)
        if self._record(event, self._handle):  # refused: this thread has another GPU's context
            event.original.record(self.stream)
        return event

    def _is_capturing(self) -> bool:
        capturing = driver.is_capturing(self._handle)
        if capturing is None:
            return bool(self.gpu.calls.cuda.is_current_stream_capturing())
        return capturing


class Gpus:
    """Finds the lane for a region. `used` holds each GPU that has had one, first come first."""

    def __init__(self) -> None:
        self.used: dict[int, Gpu] = {}
        self._calls: CudaCalls | None = None
        self._lanes: dict[tuple[int, int], Lane] = {}

    def lane(self, index: int | None = None, stream: Any = None) -> Lane | None:
        """The lane of `stream`, else of the current stream of device `index` or the current one."""
        calls = self._calls
        if calls is None:
            if not cuda_in_use():
                return None
            calls = self._calls = CudaCalls()
        if stream is not None:
            key = stream.device_index, stream.cuda_stream
            return self._lanes.get(key) or self._new_lane(calls, key[0], stream)
        if index is not None:
            return None if index == HOST else self._current_lane(calls, index)
        index = calls.current_device()
        return (
            self._lanes.get((index, calls.stream_handle(index)))
            or self._current_lane(calls, index)
            or self._lane_elsewhere(calls)
        )

    def _current_lane(self, calls: CudaCalls, index: int) -> Lane | None:
        if index not in self.used and not calls.has_context(index):
            return None  # an event would open a context there, and take its memory
        known = self._lanes.get((index, calls.stream_handle(index)))
        return known or self._new_lane(calls, index, calls.cuda.current_stream(index))

    def _lane_elsewhere(self, calls: CudaCalls) -> Lane | None:
        """For programs that put all on `cuda:1` and leave an unused device the current one."""
        in_use = self.used or filter(calls.has_context, range(calls.cuda.device_count()))
        index = next(iter(in_use), None)
        return None if index is None else self._current_lane(calls, index)

    def _new_lane(self, calls: CudaCalls, index: int, stream: Any) -> Lane:
        gpu = self.used.get(index) or self.used.setdefault(index, Gpu(calls, index))
        return self._lanes.setdefault((index, stream.cuda_stream), Lane(gpu, stream))

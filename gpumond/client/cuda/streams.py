"""The devices and streams that regions are timed on, and their events."""

import ctypes
import os
import re
from typing import Any, NamedTuple

from gpumond.client.cuda.api import CudaApi
from gpumond.model.errors import SettingError
from gpumond.model.points import Allocator

MIB = 2**20
HOST = -1
"""In place of a device's index: time the host only."""

_MIG_UUID = re.compile(r"MIG-[0-9a-f-]{36}")


class Place(NamedTuple):
    """Where the program asked for a region to be timed."""

    device_index: int | None = None
    torch_stream: Any = None


def device_index(device: object) -> int | None:
    """The index that an int, a name or a torch.device gives; None for the current GPU."""
    if device is None:
        return None
    kind, _, index = (f"cuda:{device}" if isinstance(device, int) else str(device)).partition(":")
    if kind == "cuda" and (not index or index.isdecimal()):
        return int(index) if index else None
    if kind in ("cpu", "mps", "meta", "xpu"):
        return HOST
    raise SettingError(f'device={device!r} is not a device. Give one such as 1, "cuda:1" or "cpu".')


class Event(ctypes.c_void_p):
    """The driver's handle of a torch event. What the driver refuses to do, the torch event does."""

    __slots__ = ("torch_event",)

    def __init__(self, torch_event: Any, torch_stream: Any) -> None:
        torch_event.record(torch_stream)  # torch creates the event only now
        super().__init__(torch_event.cuda_event)
        self.torch_event = torch_event

    def ms_until(self, end: "Event") -> float | None:
        """None until the GPU has reached both. After a fault on the GPU, it raises."""
        if not end.torch_event.query():
            return None
        return float(self.torch_event.elapsed_time(end.torch_event))


class Device:
    """A GPU that the program already uses."""

    def __init__(self, api: CudaApi, index: int) -> None:
        properties = api.torch_cuda.get_device_properties(index)
        self.api = api
        self.index = index
        self.name: str = properties.name
        self.uuid = _uuid(index, properties)
        self.memory_mib: float = properties.total_memory / MIB
        self.number = _physical_number(index)
        # cudaMallocAsync gives levels and peaks, and leaves all its counters at 0.
        self.has_counters: bool = api.torch_cuda.get_allocator_backend() == "native"
        self.free_events: list[Event] = []

    def read_allocator(self) -> Allocator:
        stats = self.api.memory_stats(self.index)
        allocated = stats["allocated_bytes"]["all"]
        return Allocator(
            allocated_mib=allocated["current"] / MIB,
            reserved_mib=stats["reserved_bytes"]["all"]["current"] / MIB,
            peak_mib=allocated["peak"] / MIB,
            retries=stats["num_alloc_retries"] if self.has_counters else None,
            ooms=stats["num_ooms"] if self.has_counters else None,
        )


def _uuid(index: int, properties: Any) -> str | None:
    """As NVML spells it. CUDA gives no prefix, and for a MIG instance may give the card's."""
    entry = _visible_entry(index)
    if _MIG_UUID.fullmatch(entry):
        return entry
    if (uuid := getattr(properties, "uuid", None)) is None:
        return None
    prefix = "MIG-" if " MIG " in properties.name else "GPU-"
    return prefix + str(uuid).lower().removeprefix("gpu-").removeprefix("mig-")


def _physical_number(index: int) -> int:
    """nvidia-smi's number for a device, as far as CUDA_VISIBLE_DEVICES tells."""
    entry = _visible_entry(index)
    return int(entry) if entry.isdecimal() else index


def _visible_entry(index: int) -> str:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    return visible[index].strip() if index < len(visible) else ""


class Stream:
    """A CUDA stream. `marks` is flat: each mark that is yet to be read, and then its event."""

    __slots__ = ("_free_events", "_handle", "_record_event", "device", "marks", "torch_stream")

    def __init__(self, device: Device, torch_stream: Any) -> None:
        self.device = device
        self.torch_stream = torch_stream
        self.marks: list[Any] = []
        self._handle = ctypes.c_void_p(torch_stream.cuda_stream)
        self._free_events = device.free_events
        self._record_event = device.api.driver.record_event

    def record(self) -> Event | None:
        """Record an event; None during a graph capture, where it would join the graph."""
        if self._handle and self._is_capturing():  # the default stream is never captured
            return None
        try:
            event = self._free_events.pop()
        except IndexError:
            return Event(self.device.api.new_event(), self.torch_stream)
        if self._record_event(event, self._handle):  # refused: another GPU's context is current
            event.torch_event.record(self.torch_stream)
        return event

    def _is_capturing(self) -> bool:
        api = self.device.api
        is_capturing = api.driver.is_capturing(self._handle)
        if is_capturing is None:
            return bool(api.torch_cuda.is_current_stream_capturing())
        return is_capturing


class Streams:
    """Finds a region's stream. It keeps the streams and devices found, in the order of finding."""

    def __init__(self) -> None:
        self.devices: dict[int, Device] = {}
        self.found: dict[tuple[int, int], Stream] = {}  # by the device's index and the handle

    @property
    def first_device(self) -> Device | None:
        """Its run in the log also takes what belongs to no GPU."""
        return next(iter(self.devices.values()), None)

    def find(self, api: CudaApi, place: Place | None = None) -> Stream | None:
        """The given stream, else the current one of the given device or of the current device."""
        if place is not None:
            index, given = place
            if given is not None:
                known = self.found.get((given.device_index, given.cuda_stream))
                return known or self._add(api, given.device_index, given)
            if index is not None:
                return None if index == HOST else self._current(api, index)
        index = api.current_device()
        return (
            self.found.get((index, api.stream_handle(index)))
            or self._current(api, index)
            or self._on_another_device(api)
        )

    def _current(self, api: CudaApi, index: int) -> Stream | None:
        if index not in self.devices and not api.has_context(index):
            return None  # an event would open a context there, and take its memory
        known = self.found.get((index, api.stream_handle(index)))
        return known or self._add(api, index, api.torch_cuda.current_stream(index))

    def _on_another_device(self, api: CudaApi) -> Stream | None:
        """For programs that put all on `cuda:1` and leave an unused device the current one."""
        in_use = self.devices or filter(api.has_context, range(api.torch_cuda.device_count()))
        index = next(iter(in_use), None)
        return None if index is None else self._current(api, index)

    def _add(self, api: CudaApi, index: int, torch_stream: Any) -> Stream:
        device = self.devices.get(index) or self.devices.setdefault(index, Device(api, index))
        stream = Stream(device, torch_stream)
        return self.found.setdefault((index, torch_stream.cuda_stream), stream)

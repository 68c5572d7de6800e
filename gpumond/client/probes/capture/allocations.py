"""Which lines allocate the GPU memory that is in use."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from gpumond.client.cuda import profiler_calls
from gpumond.client.cuda.streams import MIB, Device
from gpumond.client.probes.frames import package_of
from gpumond.client.record.marks import MemoryLevels
from gpumond.model.captures import LineMemory
from gpumond.model.locations import Location

_NEARLY_FULL_SHARE = 0.85  # the report warns later, but also counts what is not torch's
_READINGS_KEPT = 256
_WARM_UP_READINGS = 1  # the optimizer's state may come after the first
_LINES_KEPT = 8  # by growth, and as many by size

Held = Counter[tuple[int, Location | None]]
"""Bytes, by the index of the device and the line that allocated them."""


class MemoryTrend:
    """The latest readings between steps."""

    def __init__(self) -> None:
        self._mib: dict[Device, deque[float]] = defaultdict(lambda: deque(maxlen=_READINGS_KEPT))

    def add(self, levels: MemoryLevels) -> None:
        for device, allocator in levels.allocators.items():
            self._mib[device].append(allocator.allocated_mib)

    def is_rising_or_full(self, device: Device) -> bool:
        """Also where there are too few readings to tell."""
        now, earlier = device.read_allocator(), list(self._mib[device])[_WARM_UP_READINGS:]
        if len(earlier) < 2 or now.allocated_mib > min(earlier) or now.retries or now.ooms:
            return True
        free, _ = device.api.torch_cuda.mem_get_info(device.index)
        others_mib = device.memory_mib - free / MIB - now.reserved_mib
        return bool(now.peak_mib + others_mib >= _NEARLY_FULL_SHARE * device.memory_mib)


class Allocations:
    """Has torch keep the stack of each new block, and looks at the blocks up to three times.

    A history of all allocations would take seconds to read.
    """

    def __init__(self, devices: Sequence[Device], own_files: set[str]) -> None:
        self._devices = devices
        self._own_files = own_files
        self._at_peak: Held | None = None
        self._before: Held = Counter()

    def start(self) -> None:
        profiler_calls.keep_allocation_stacks(True)

    def stop(self) -> None:
        profiler_calls.keep_allocation_stacks(False)

    def note_peak(self) -> None:
        """As the first backward pass begins, when all that it needs is held."""
        if self._at_peak is None:
            self._at_peak = self._held()

    def note_first_step(self) -> None:
        """After a whole step, so that what each step replaces is not taken for growth."""
        self._before = self._held()

    def lines(self, steps: int) -> tuple[LineMemory, ...]:
        """At the end of so many more steps."""
        after = self._held()  # which is the peak where steps are seen to begin with backward
        most = max(after, self._at_peak or after, key=_bytes_with_lines)
        grown = after - self._before
        numbers = {device.index: device.number for device in self._devices}
        keys = dict.fromkeys([*_largest(grown), *_largest(most)])
        return tuple(
            LineMemory(numbers[key[0]], key[1], most[key] / MIB, grown[key] / MIB / steps)
            for key in keys
        )

    def _held(self) -> Held:
        held: Held = Counter()
        indexes = {device.index for device in self._devices}
        for segment in self._devices[0].api.torch_cuda.memory_snapshot():
            for block in segment["blocks"] if segment["device"] in indexes else ():
                if block["state"] == "active_allocated":
                    line = self._own_line(block.get("frames", ()))
                    held[segment["device"], line] += block["size"]
        return held

    def _own_line(self, frames: Iterable[Mapping[str, Any]]) -> Location | None:
        for frame in frames:  # innermost first
            file = frame["filename"]
            if file in self._own_files or package_of(file) is None:
                return Location(file, frame["line"], frame["name"])
        return None


def _bytes_with_lines(held: Held) -> int:
    return sum(size for (_, line), size in held.items() if line is not None)


def _largest(held: Held) -> list[tuple[int, Location | None]]:
    return [key for key, _ in held.most_common(_LINES_KEPT)]

"""Reading CUDA and host memory around a region, as often as the region can afford."""

import random
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from gpumond.client.cuda.streams import MIB, Device, Stream
from gpumond.client.record.marks import MemoryLevels, MemoryReading, MemoryUse, Start
from gpumond.client.record.tree import Node
from gpumond.client.settings import Settings
from gpumond.client.system import System
from gpumond.client.warnings import Warnings

FIRST_OCCURRENCES = 8
_ALWAYS_UNDER_SHARE = 0.01
_SAMPLING_SHARE = 0.001
_GAP_AFTER_FAILURE = 1000


def read_levels(
    system: System, devices: Iterable[Device], after_step: int | None = None
) -> MemoryLevels:
    allocators = {device: device.read_allocator() for device in list(devices)}
    rss, shared = system.read_rss()
    return MemoryLevels(allocators, rss / MIB, shared and shared / MIB, after_step)


def _known_peak(before: MemoryReading, after: MemoryReading) -> int | None:
    """The most that was allocated between two readings, if torch's all-time peak tells."""
    if before.ever_allocated is not None and after.ever_allocated == before.ever_allocated:
        return before.allocated
    is_at_peak = after.peak in (before.allocated, after.allocated)
    if after.peak > before.peak or (after.peak == before.peak and is_at_peak):
        return after.peak
    return None


class _ExactPeaks:
    """A device has one peak counter. Before each reset, all open regions learn what it said."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._peaks: dict[MemoryReading, int] = {}  # since each open region's start

    def begin(self, device: Device, read: Callable[[Device], MemoryReading]) -> MemoryReading:
        with self._lock:
            reading = self._share(device, read(device))
            device.api.torch_cuda.reset_peak_memory_stats(device.index)
            self._peaks[reading] = reading.allocated
        return reading

    def end(self, before: MemoryReading, after: MemoryReading) -> int | None:
        """The most that was allocated since `begin` gave `before`; None if it did not."""
        if before.device is None or before not in self._peaks:
            return None
        with self._lock:
            self._share(before.device, after)
            return self._peaks.pop(before)

    def _share(self, device: Device, now: MemoryReading) -> MemoryReading:
        for reading, peak in list(self._peaks.items()):
            if reading.device is not None and reading.device.index == device.index:
                self._peaks[reading] = max(peak, now.peak)
        return now


_exact_peaks = _ExactPeaks()


@dataclass(slots=True)
class _Schedule:
    """How often one region's memory is read."""

    gap: int = 1  # the occurrences that the next reading stands for
    gpu_ms: float = 0.0  # of a recent occurrence
    recent: Start | None = None  # one whose GPU time is awaited


class MemoryProbe:
    """Reads memory around an occurrence, and chooses which one of its region is read next."""

    def __init__(self, system: System, settings: Settings, warnings: Warnings) -> None:
        self._system = system
        self._warnings = warnings
        self._exact = settings.exact_peaks
        self._always = settings.exact_peaks or settings.memory == "always"
        self._schedules: dict[Node, _Schedule] = defaultdict(_Schedule)
        self._random = random.Random()  # the program's own generator is not ours to advance
        self._cost_s = 1.0  # of an occurrence's two readings

    def before(self, node: Node, stream: Stream | None) -> MemoryReading | None:
        began = self._system.clock()
        try:
            if stream is not None and self._exact:
                return _exact_peaks.begin(stream.device, self._read)
            return self._read(stream.device if stream else None)
        except Exception as error:  # noqa: BLE001 - some allocators keep no statistics
            self._failed(node, error)
            return None
        finally:
            # It follows a cheaper reading at once and a dearer one slowly: we may have slept.
            self._cost_s = min(2 * (self._system.clock() - began), self._cost_s * 1.25)

    def after(self, start: Start, before: MemoryReading, ended: float) -> MemoryUse | None:
        try:
            after = self._read(before.device)
        except Exception as error:  # noqa: BLE001 - as above
            self._failed(start.node, error)
            return None
        schedule = self._schedules[start.node]
        weight = schedule.gap * start.weight
        schedule.gap = start.node.memory_countdown = self._next_gap(start, ended, schedule)
        rss_delta_mib = (after.rss - before.rss) / MIB
        if before.device is None:
            return MemoryUse(None, None, rss_delta_mib, weight)
        peak = _exact_peaks.end(before, after)
        if peak is None:
            peak = _known_peak(before, after)
        peak_mib = None if peak is None else (peak - before.allocated) / MIB
        delta_mib = (after.allocated - before.allocated) / MIB
        return MemoryUse(delta_mib, peak_mib, rss_delta_mib, weight)

    def _read(self, device: Device | None) -> MemoryReading:
        rss = self._system.read_rss().total
        if device is None:
            return MemoryReading(None, rss)
        counts = device.api.memory_stats(device.index)["allocated_bytes"]["all"]
        ever = counts["allocated"] if device.has_counters else None
        return MemoryReading(device, rss, counts["current"], counts["peak"], ever)

    def _next_gap(self, start: Start, ended: float, schedule: _Schedule) -> int:
        if self._always or start.node.label is None:
            return 1
        if schedule.recent is not None and schedule.recent.gpu is not None:
            schedule.gpu_ms, schedule.recent = schedule.recent.gpu[0] or 0.0, None
        if schedule.recent is None and start.stream is not None:
            schedule.recent = start
        share = self._cost_s / max(ended - start.began, schedule.gpu_ms / 1e3, 1e-9)
        if share < _ALWAYS_UNDER_SHARE or start.occurrence + 1 < FIRST_OCCURRENCES:
            return 1
        mean_gap = min(round(share / _SAMPLING_SHARE), self._system.max_memory_gap)
        return self._random.randrange(1, 2 * mean_gap)  # random, or it could lock onto a period

    def _failed(self, node: Node, error: Exception) -> None:
        node.memory_countdown = _GAP_AFTER_FAILURE
        self._warnings.failed("read memory", error)

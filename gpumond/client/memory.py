"""Reading CUDA and host memory around a region, as often as it can bear."""

import functools
import os
import random
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from time import perf_counter
from typing import NamedTuple

from gpumond.client.gpus import MIB, Gpu, Gpus
from gpumond.client.settings import Settings
from gpumond.client.spans import Span
from gpumond.model.points import Allocator

FIRST_OCCURRENCES = 8
_ALWAYS_UNDER_SHARE = 0.01
_SAMPLING_SHARE = 0.001
_MAX_MEAN_GAP = 256


class Use(NamedTuple):
    """What one occurrence did to memory."""

    cuda_delta_mib: float | None
    cuda_peak_mib: float | None
    rss_delta_mib: float
    weight: int


class Levels(NamedTuple):
    allocators: dict[Gpu, Allocator]
    rss_mib: float | None
    shared_mib: float | None = None
    after_step: int | None = None  # None where they were not read between steps

    def with_counters_of(self, later: "Levels") -> "Levels":
        """The memory that was in use then, with the peaks and the retries that have come since."""
        allocators = {
            gpu: replace(now, allocated_mib=self.allocators.get(gpu, now).allocated_mib)
            for gpu, now in later.allocators.items()
        }
        return self._replace(allocators=allocators)


@dataclass(slots=True, eq=False)
class Reading:
    """Bytes, at one moment."""

    rss: int
    allocated: int = 0
    peak: int = 0
    ever_allocated: int = 0
    cost_s: float = 0.0


@functools.cache
def _rss_reader(pid: int) -> Callable[[], tuple[int, int | None]]:
    """Gives the resident bytes, and those of them that are mapped files or shared memory.

    A held descriptor is seven times as quick as psutil, but stays the parent's in a fork.
    """
    try:
        statm, page_bytes = os.open("/proc/self/statm", os.O_RDONLY), os.sysconf("SC_PAGE_SIZE")
    except OSError:
        import psutil

        process = psutil.Process(pid)
        return lambda: (int(process.memory_info().rss), None)

    def read() -> tuple[int, int]:
        pages = os.pread(statm, 128, 0).split()
        return int(pages[1]) * page_bytes, int(pages[2]) * page_bytes

    return read


def rss_bytes() -> int:
    return _rss_reader(os.getpid())()[0]


def read_allocator(gpu: Gpu) -> Allocator:
    stats = gpu.calls.memory_stats(gpu.index)
    allocated = stats["allocated_bytes"]["all"]
    return Allocator(
        allocated_mib=allocated["current"] / MIB,
        reserved_mib=stats["reserved_bytes"]["all"]["current"] / MIB,
        peak_mib=allocated["peak"] / MIB,
        retries=stats["num_alloc_retries"],
        ooms=stats["num_ooms"],
    )


def read_levels(gpus: Gpus, after_step: int | None = None) -> Levels:
    allocators = {gpu: read_allocator(gpu) for gpu in list(gpus.used.values())}
    resident, shared = _rss_reader(os.getpid())()
    return Levels(allocators, resident / MIB, shared and shared / MIB, after_step)


def _read(gpu: Gpu | None) -> Reading:
    if gpu is None:
        return Reading(rss_bytes())
    allocated = gpu.calls.memory_stats(gpu.index)["allocated_bytes"]["all"]
    return Reading(rss_bytes(), allocated["current"], allocated["peak"], allocated["allocated"])


def _known_peak(before: Reading, after: Reading) -> int | None:
    """The most that was allocated between two readings, if torch's all-time peak tells."""
    if after.ever_allocated == before.ever_allocated:
        return before.allocated
    touched = after.peak in (before.allocated, after.allocated)
    if after.peak > before.peak or (after.peak == before.peak and touched):
        return after.peak
    return None


class _ExactPeaks:
    """A device has one peak counter. Before each reset, all open regions learn what it said."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._watching: dict[Reading, int] = {}

    def begin(self, gpu: Gpu) -> Reading:
        with self._lock:
            reading = self._read_for_all(gpu)
            gpu.calls.cuda.reset_peak_memory_stats(gpu.index)
            reading.peak = reading.allocated
            self._watching[reading] = gpu.index
        return reading

    def watches(self, reading: Reading) -> bool:
        return reading in self._watching

    def end(self, gpu: Gpu, before: Reading) -> Reading:
        """Afterwards `before.peak` is the most that was allocated since `begin`."""
        with self._lock:
            try:
                return self._read_for_all(gpu)
            finally:
                del self._watching[before]

    def _read_for_all(self, gpu: Gpu) -> Reading:
        now = _read(gpu)
        for reading, index in list(self._watching.items()):
            if index == gpu.index:
                reading.peak = max(reading.peak, now.peak)
        return now


_exact_peaks = _ExactPeaks()


class MemoryProbe:
    """Reads memory for a span, and chooses which occurrence of its region is read next."""

    def __init__(self, settings: Settings) -> None:
        self._exact = settings.exact_peaks
        self._always = settings.exact_peaks or settings.memory == "always"
        self._random = random.Random()  # the program's own generator is not ours to advance
        self._cost_s = 1.0

    def before(self, span: Span) -> None:
        began, gpu = perf_counter(), span.gpu
        reading = _exact_peaks.begin(gpu) if self._exact and gpu else _read(gpu)
        reading.cost_s = perf_counter() - began
        span.memory_before = reading

    def after(self, span: Span, before: Reading) -> None:
        gpu, node = span.gpu, span.node
        span.memory_before = None
        peak: int | None
        if gpu and _exact_peaks.watches(before):
            after, peak = _exact_peaks.end(gpu, before), before.peak
        else:
            after = _read(gpu)
            peak = _known_peak(before, after)
        span.memory = Use(
            (after.allocated - before.allocated) / MIB if gpu else None,
            (peak - before.allocated) / MIB if gpu and peak is not None else None,
            (after.rss - before.rss) / MIB,
            node.memory_gap * span.weight,
        )
        # It follows a cheaper reading at once and a dearer one slowly: the thread may have slept.
        self._cost_s = min(2 * before.cost_s, self._cost_s * 1.25)
        node.memory_in = node.memory_gap = self._next_gap(span)

    def _next_gap(self, span: Span) -> int:
        if self._always or span.node.label is None or span.occurrence + 1 < FIRST_OCCURRENCES:
            return 1
        share = self._cost_s * 1e3 / max(span.host_ms, span.node.typical_ms, 1e-6)
        if share < _ALWAYS_UNDER_SHARE:
            return 1
        mean_gap = min(round(share / _SAMPLING_SHARE), _MAX_MEAN_GAP)
        return self._random.randrange(1, 2 * mean_gap)  # random, or it could lock onto a period

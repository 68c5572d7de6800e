"""A rank's steps and regions over time, in a bounded number of batches."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from gpumond.model.region_stats import RegionStats, Site

BATCHES_KEPT = 256
BATCHES_CHARTED = 1024

Level = tuple[int, float]
"""How many steps had ended since the warm-up, and the MiB of memory in use then."""


@dataclass(slots=True)
class BatchTime:
    """The time that a region, or the step itself, took in a batch."""

    ms: float = 0.0  # in all: on the GPU where it was timed there, else on the host
    host_ms: float = 0.0  # in all
    least_ms: float = float("inf")  # per step, in the fastest of the logged points
    most_ms: float = 0.0  # and in the slowest, so that merging hides no spike

    def add(self, ms: float, host_ms: float, least_ms: float, most_ms: float) -> None:
        self.ms += ms
        self.host_ms += host_ms
        if least_ms < self.least_ms:
            self.least_ms = least_ms
        if most_ms > self.most_ms:
            self.most_ms = most_ms

    def merge(self, other: "BatchTime") -> None:
        self.add(other.ms, other.host_ms, other.least_ms, other.most_ms)


@dataclass(slots=True)
class StepBatch:
    """The sums of `count` consecutive training steps, numbered from `first` to `last`."""

    count: int = 0
    first: int = 0
    last: int = 0
    began: float = 0.0
    ended: float = 0.0
    slowest: int = 0  # the step with the most host time
    slowest_ms: float = 0.0
    long_gc_ms: float = 0.0  # in the points that had a long garbage collection
    longest_gc_ms: float = 0.0
    step: BatchTime = field(default_factory=BatchTime)
    regions: dict[Site, BatchTime] = field(default_factory=lambda: defaultdict(BatchTime))
    counts: dict[str, float] = field(default_factory=lambda: defaultdict(int))
    levels: dict[str, Level] = field(default_factory=dict)  # the last of each GPU, and of RSS

    @property
    def step_ms(self) -> float:
        return self.step.ms / self.count

    def add_regions(self, regions: Mapping[Site, RegionStats], steps: int) -> None:
        """Take in the regions of some of its steps."""
        for site, stats in regions.items():
            ms = host_ms = (stats.host_ms.mean or 0.0) * stats.calls
            if (gpu_ms := stats.gpu_ms.mean) is not None:
                ms = gpu_ms * stats.calls
            self.regions[site].add(ms, host_ms, ms / steps, ms / steps)

    def merge(self, later: "StepBatch") -> None:
        if not self.count:
            self.first, self.began = later.first, later.began
        if not self.count or later.slowest_ms > self.slowest_ms:
            self.slowest, self.slowest_ms = later.slowest, later.slowest_ms
        self.count += later.count
        self.last, self.ended = later.last, later.ended
        self.long_gc_ms += later.long_gc_ms
        self.longest_gc_ms = max(self.longest_gc_ms, later.longest_gc_ms)
        self.step.merge(later.step)
        for site, time in later.regions.items():
            self.regions[site].merge(time)
        for name, amount in later.counts.items():
            self.counts[name] += amount
        self.levels.update(later.levels)


def merged(batches: Iterable[StepBatch]) -> StepBatch:
    total = StepBatch()
    for batch in batches:
        total.merge(batch)
    return total


class StepSeries:
    """Batches in the order of time. Once there are `limit`, neighbours are merged in pairs."""

    def __init__(self, limit: int = BATCHES_KEPT) -> None:
        self._limit = limit
        self._batches: list[StepBatch] = []
        self._size = 1  # how many of the added batches make one of these
        self._added = 0

    def add(self, batch: StepBatch, regions: Mapping[Site, RegionStats]) -> None:
        if self._added % self._size:
            self._batches[-1].merge(batch)
        else:
            if len(self._batches) == self._limit:
                self._batches = self.batches(self._limit // 2)
                self._size *= 2
            self._batches.append(batch)
        self._batches[-1].add_regions(regions, batch.count)
        self._added += 1

    def batches(self, at_most: int = BATCHES_KEPT) -> list[StepBatch]:
        batches = self._batches
        while len(batches) > at_most:
            batches = [merged(batches[n : n + 2]) for n in range(0, len(batches), 2)]
        return batches

    def levels(self) -> dict[str, list[Level]]:
        levels = defaultdict(list)
        for batch in self.batches():
            for name, level in batch.levels.items():
                levels[name].append(level)
        return levels

"""A rank's steps and regions over time, in a bounded number of batches."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from gpumond.model.locations import Location
from gpumond.model.region_stats import EDGE_RATIO, Measure, RegionStats, Site

BATCHES_KEPT = 256
BATCHES_CHARTED = 1024
_LINES_KEPT = 16
_FEWEST_BATCHES, _MOST_BATCHES = 3, 16  # for the noise
_MEDIANS_ERROR_IN_MADS = 1.86  # for one value of a normal distribution

Level = tuple[int, float]
"""How many steps had ended since the warm-up, and the MiB of memory in use then."""


@dataclass(slots=True)
class BatchTime:
    """The time that a region, or the step itself, took in a batch."""

    ms: float = 0.0  # in all: on the GPU where it was timed there, else on the host
    host_ms: float = 0.0  # in all
    least_ms: float = math.inf  # per step, in the fastest of the logged points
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
    counted_ms: float = 0.0  # the time that its counts took
    long_gc_ms: float = 0.0  # in the points that had a long garbage collection
    longest_gc_ms: float = 0.0
    step: BatchTime = field(default_factory=BatchTime)
    regions: dict[Site, BatchTime] = field(default_factory=lambda: defaultdict(BatchTime))
    counts: dict[str, float] = field(default_factory=lambda: defaultdict(int))
    levels: dict[str, Level] = field(default_factory=dict)  # the last of each GPU, and of RSS
    sampled_ms: float = 0.0
    lines: dict[Location, float] = field(default_factory=dict)  # of that, with no GPU at work
    cpu_s: float = 0.0  # of the process and its descendants, within `cpu_span_s`
    cpu_span_s: float = 0.0
    in_steps_s: float = 0.0  # the part of that span which lay in steps
    preempted_s: float = 0.0  # the part of that in which they waited for a core
    crowded_s: float = 0.0  # the part of that which descendants can have caused

    @property
    def step_ms(self) -> float:
        return self.step.ms / self.count

    @property
    def cores(self) -> float | None:
        return self.cpu_s / self.cpu_span_s if self.cpu_span_s else None

    @property
    def preempted(self) -> float:
        """As a share of the steps' time."""
        return min(self.preempted_s / self.in_steps_s, 1.0) if self.in_steps_s else 0.0

    @property
    def crowded(self) -> float:
        return min(self.crowded_s / self.in_steps_s, 1.0) if self.in_steps_s else 0.0

    def ms_at(self, line: Location) -> float:
        """Per step."""
        return self.lines.get(line, 0.0) / (self.sampled_ms or 1.0) * self.step_ms

    def add_lines(self, sampled_ms: float, lines: Iterable[tuple[Location, float]]) -> None:
        self.sampled_ms += sampled_ms
        for line, ms in lines:
            self.lines[line] = self.lines.get(line, 0.0) + ms
        if len(self.lines) > _LINES_KEPT:
            self.lines = dict(Counter(self.lines).most_common(_LINES_KEPT))

    def add_regions(self, regions: Mapping[Site, RegionStats], steps: int) -> None:
        """Take in the regions of some of its steps."""
        for site, stats in regions.items():
            ms = host_ms = (stats.host_ms.mean or 0.0) * stats.calls
            if (gpu_ms := stats.gpu_ms.mean) is not None:
                ms = gpu_ms * stats.calls
            self.regions[site].add(ms, host_ms, ms / steps, ms / steps)

    def add_counts(self, other: "StepBatch") -> None:
        self.counted_ms += other.counted_ms
        for name, amount in other.counts.items():
            self.counts[name] += amount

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
        self.add_counts(later)
        self.levels.update(later.levels)
        self.add_lines(later.sampled_ms, later.lines.items())
        self.cpu_s += later.cpu_s
        self.preempted_s += later.preempted_s
        self.crowded_s += later.crowded_s
        self.cpu_span_s += later.cpu_span_s
        self.in_steps_s += later.in_steps_s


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

    def noise(self, step_times: Measure, name: str | None = None) -> float | None:
        """Half of a 95% interval for the time per step, or per `name`, as a share of it.

        Steps drift together, so it is the wider of what long batches and single steps give.
        """
        widths = []
        deviation, steps = step_times.deviation(), step_times.measured
        if deviation is not None and step_times.mean and steps > 1:
            widths.append(_student(steps - 1) * deviation / math.sqrt(steps) / step_times.mean)
        batches = self.batches(_MOST_BATCHES)
        amounts = [batch.count if name is None else batch.counts.get(name, 0) for batch in batches]
        total_ms, total, count = sum(batch.step.ms for batch in batches), sum(amounts), len(batches)
        if count >= _FEWEST_BATCHES and total and total_ms:
            expected_ms = [amount * total_ms / total for amount in amounts]
            distance = math.dist([batch.step.ms for batch in batches], expected_ms)
            widths.append(_student(count - 1) * distance * (count / (count - 1)) ** 0.5 / total_ms)
        return max(widths, default=None)

    def median_noise(self, step_times: Measure) -> float | None:
        """The same for the median step, which a few long pauses leave alone."""
        low, median, high = step_times.percentiles(25, 50, 75)
        paces = [batch.step_ms for batch in self.batches(_MOST_BATCHES)]
        if not (low and median and high) or len(paces) < _FEWEST_BATCHES:
            return None
        usual = statistics.median(paces)
        of_batches = statistics.median(abs(p / usual - 1) for p in paces) / math.sqrt(len(paces))
        of_steps = (high - low) / 2 / median / math.sqrt(step_times.measured)
        error = _MEDIANS_ERROR_IN_MADS * max(of_batches, of_steps)
        return _student(len(paces) - 1) * error + (EDGE_RATIO - 1) / 2


def _student(freedom: int) -> float:
    """Student's t for 95%, to within 2%."""
    return 12.71 if freedom == 1 else 1.96 + 2.4 / freedom + 4.4 / freedom**2

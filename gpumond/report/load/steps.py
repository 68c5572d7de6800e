"""One rank's training steps: the warm-up set apart, and the rest summed."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from gpumond.model.points import Point, Steps
from gpumond.model.region_stats import RegionStats, Site
from gpumond.report.load.sketches import Batch, Batches, Thinned
from gpumond.report.period import Period

RSS = ""
"""In place of a GPU's name: the host memory that is the process's own."""

LONG_PAUSE_MS = 50.0

_WINDOWS_TO_JUDGE_BY = 16
_SLOWER_WHILE_WARMING = 1.25
_EARLY_STEPS = 16
_UNBROKEN_SHARE = 0.95
_LONGEST_SPAN_S = 600.0

Regions = dict[Site, RegionStats]


def merge_into(regions: Regions, site: Site, stats: RegionStats) -> None:
    if site in regions:
        regions[site].merge(stats)
    else:
        regions[site] = stats


@dataclass
class Window:
    """The points from one in which steps ended up to the next such."""

    regions: Regions = field(default_factory=dict)
    counts: dict[str, float] = field(default_factory=dict)
    levels: dict[str, tuple[int | None, float]] = field(default_factory=dict)  # step, and MiB
    long_gc_ms: float = 0.0
    longest_gc_ms: float = 0.0
    steps: Steps | None = None
    step_ms: float = 0.0  # the mean: on the GPU where there is one, since the host runs ahead
    host_ms: float = 0.0  # in all

    def add(self, point: Point, gpu: str | None) -> None:
        for site, stats in point.regions.items():
            if site.in_training_step:
                merge_into(self.regions, site, stats)
                if site.kind == "step" and point.steps and stats.calls:
                    self._end(point.steps, stats)
        if training := point.throughput.get(""):
            for name, amount in training.counts.items():
                self.counts[name] = self.counts.get(name, 0) + amount
        if point.at_step_end:
            self._note_levels(point, gpu)
        is_in_phase = any(site.phase for site in point.regions)
        if point.pauses and point.pauses.max_ms >= LONG_PAUSE_MS and not is_in_phase:
            self.long_gc_ms += point.pauses.total_ms
            self.longest_gc_ms = max(self.longest_gc_ms, point.pauses.max_ms)

    def _end(self, steps: Steps, stats: RegionStats) -> None:
        self.steps = steps
        host_ms = stats.host_ms.mean or (steps.ended - steps.began) * 1e3 / steps.count
        self.host_ms = host_ms * steps.count
        self.step_ms = stats.gpu_ms.mean or host_ms

    def _note_levels(self, point: Point, gpu: str | None) -> None:
        if point.allocator and gpu:
            self.levels[gpu] = point.read_after_step, point.allocator.allocated_mib
        if point.rss_mib:  # a data set that is mapped into memory grows the RSS, and is no leak
            self.levels[RSS] = point.read_after_step, point.rss_mib - (point.shared_mib or 0)


def _warming(windows: Sequence[Window]) -> int:
    """How many of a run's first windows are warm-up.

    They are the first, any slow one within the first few steps, and slow ones right after those.
    """
    count, steps_before = min(len(windows) - 1, 1), 0
    for number, window in enumerate(windows[: min(len(windows) - 1, _WINDOWS_TO_JUDGE_BY // 2)]):
        usual_ms = statistics.median(later.step_ms for later in windows[number + 1 :])
        is_slow = window.step_ms > _SLOWER_WHILE_WARMING * usual_ms
        if is_slow and (number == count or steps_before < _EARLY_STEPS):
            count = number + 1
        steps_before += window.steps.count if window.steps else 0
    return count


class StepLog:
    """Takes points in order. All but `warm_up` is of the steps after the warm-up."""

    def __init__(self, on_window: Callable[[Window], None] | None, *, from_the_start: bool) -> None:
        self.warm_up = Batch()
        self.steady = Batch()
        self.includes_warm_up = False  # the run was too short to leave it out
        self.regions: Regions = {}
        self.order: dict[Site, None] = {}  # as they first ended
        self.batches = Batches()
        self.levels: dict[str, Thinned[tuple[int, float]]] = defaultdict(lambda: Thinned(256))
        self.spans: Thinned[Period] = Thinned(4096)  # in which there was nothing but steps
        self.long_gc_ms = self.longest_gc_ms = 0.0
        self.began: float | None = None  # the first step, of the warm-up too
        self.steady_began: float | None = None
        self.last_step: int | None = None
        self.slowest: Steps | None = None
        self._on_window = on_window
        self._open = Window()
        self._gpus: set[str | None] = set()  # that have reported on its steps
        self._opening: list[Window] | None = [] if from_the_start else None
        self._span: Period | None = None

    def add(self, point: Point, gpu: str | None) -> None:
        """A window stays open for the points that other GPUs have of the same steps."""
        steps = self._open.steps
        if steps and not (point.steps and point.steps.last == steps.last and gpu not in self._gpus):
            self._end_window()
        self._open.add(point, gpu)
        if steps := self._open.steps:
            self._gpus.add(gpu)
            self.began, self.last_step = self.began or steps.began, steps.last

    def close(self) -> Regions:
        """Gives the regions of a first step that never ended."""
        self._end_window()
        self._settle()
        if self._span:
            self.spans.add(self._span)
        if self.began is None:
            return self._open.regions
        for site, stats in self._open.regions.items():
            if not stats.calls:  # the histograms that a long run writes at its end
                merge_into(self.regions, site, stats)
        return {}

    def _end_window(self) -> None:
        if self._open.steps is None:
            return
        window, self._open, self._gpus = self._open, Window(), set()
        self.order.update(dict.fromkeys(window.regions))
        if self._on_window:
            self._on_window(window)
        if self._opening is None:
            self._take(window)
        else:
            self._opening.append(window)
            if len(self._opening) == _WINDOWS_TO_JUDGE_BY:
                self._settle()

    def _settle(self) -> None:
        windows, self._opening = self._opening or [], None
        self.includes_warm_up = self.includes_warm_up or len(windows) == 1
        warming = _warming(windows)
        for window in windows[:warming]:
            assert window.steps
            self.warm_up.add(window.steps.count, window.host_ms, window.counts)
        for window in windows[warming:]:
            self._take(window)

    def _take(self, window: Window) -> None:
        steps = window.steps
        assert steps
        self.steady_began = self.steady_began or steps.began
        self.steady.add(steps.count, window.host_ms, window.counts)
        self.batches.add(steps.count, window.step_ms * steps.count, window.counts)
        for site, stats in window.regions.items():
            merge_into(self.regions, site, stats)
        for name, (step, mib) in window.levels.items():
            steps_ago = 0 if step is None else steps.last - step
            if steps_ago < self.steady.steps:
                self.levels[name].add((self.steady.steps - steps_ago, mib))
        self.long_gc_ms += window.long_gc_ms
        self.longest_gc_ms = max(self.longest_gc_ms, window.longest_gc_ms)
        if self.slowest is None or steps.slowest_ms > self.slowest.slowest_ms:
            self.slowest = steps
        self._extend_span(Period(steps.began, steps.ended), window.host_ms / 1e3)

    def _extend_span(self, period: Period, stepping_s: float) -> None:
        if stepping_s < _UNBROKEN_SHARE * period.length_s:  # a phase, or a break between loops
            return
        span, slack_s = self._span, (1 - _UNBROKEN_SHARE) * period.length_s
        if span and abs(period.since - span.until) <= slack_s and span.length_s < _LONGEST_SPAN_S:
            self._span = Period(span.since, period.until)
            return
        if span:
            self.spans.add(span)
        self._span = period

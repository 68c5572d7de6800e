"""One rank's training steps: the warm-up set apart, and the rest summed."""

import statistics
from collections import defaultdict
from collections.abc import Sequence

from gpumond.model.points import Point, Steps
from gpumond.model.region_stats import Site
from gpumond.report.load.sketches import Batch, Batches, Thinned
from gpumond.report.load.windows import Regions, Window, Windows, merge_into
from gpumond.report.period import Period

WINDOWS_TO_JUDGE_BY = 16

_SLOWER_WHILE_WARMING = 1.25
_EARLY_STEPS = 16
_UNBROKEN_SHARE = 0.95
_LONGEST_SPAN_S = 600.0


def _warming(windows: Sequence[Window]) -> int:
    """How many of a run's first windows are warm-up.

    They are the first, any slow one within the first few steps, and slow ones right after those.
    """
    count, steps_before = min(len(windows) - 1, 1), 0
    for number, window in enumerate(windows[: min(len(windows) - 1, WINDOWS_TO_JUDGE_BY // 2)]):
        usual_ms = statistics.median(later.step_ms for later in windows[number + 1 :])
        is_slow = window.step_ms > _SLOWER_WHILE_WARMING * usual_ms
        if is_slow and (number == count or steps_before < _EARLY_STEPS):
            count = number + 1
        steps_before += window.steps.count if window.steps else 0
    return count


class StepLog:
    """Takes points in order. All but `warm_up` is of the steps after the warm-up."""

    def __init__(self, *, from_the_start: bool) -> None:
        self.warm_up = Batch()
        self.steady = Batch()
        self.includes_warm_up = False  # the run was too short to leave it out
        self.regions: Regions = {}
        self.order: dict[Site, None] = {}  # as they first ended
        self.batches = Batches()
        self.levels: dict[str, Thinned[tuple[int, float]]] = defaultdict(lambda: Thinned(256))
        self.spans: Thinned[Period] = Thinned(4096)  # in which there was nothing but steps
        self.long_gc_ms = self.longest_gc_ms = 0.0
        self.steady_began: float | None = None
        self.slowest: Steps | None = None
        self._windows = Windows(self._add_window)
        self._opening: list[Window] | None = [] if from_the_start else None
        self._span: Period | None = None

    @property
    def began(self) -> float | None:
        """The first step, of the warm-up too."""
        return self._windows.began

    @property
    def last_step(self) -> int | None:
        return self._windows.last_step

    def add(self, point: Point, gpu: str | None) -> None:
        self._windows.add(point, gpu)

    def close(self) -> Regions:
        """Gives the regions of a first step that never ended."""
        rest = self._windows.close()
        self._settle()
        if self._span:
            self.spans.add(self._span)
        if self.began is None:
            return rest
        for site, stats in rest.items():
            if not stats.calls:  # the histograms that a long run writes at its end
                merge_into(self.regions, site, stats)
        return {}

    def _add_window(self, window: Window) -> None:
        self.order.update(dict.fromkeys(window.regions))
        if self._opening is None:
            self._take(window)
        else:
            self._opening.append(window)
            if len(self._opening) == WINDOWS_TO_JUDGE_BY:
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

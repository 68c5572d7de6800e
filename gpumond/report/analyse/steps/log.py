"""One rank's training steps: the warm-up set apart, and the rest summed."""

import heapq
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

from gpumond.model.points import Point, Steps
from gpumond.model.probes import Probed, Stacks
from gpumond.model.region_stats import RegionStats, Site
from gpumond.report.analyse.probe_log import add_stacks, ms_of
from gpumond.report.analyse.steps.loops import NumberedLoops
from gpumond.report.analyse.steps.series import BatchTime, StepBatch, StepSeries, merged
from gpumond.report.period import Period

RSS = ""  # in place of a GPU's name: the host memory that is the process's own
CHILDREN = "children"  # likewise: that of its descendants
LONG_PAUSE_MS = 50.0

_WINDOWS_TO_JUDGE_BY = 16
_SLOWER_WHILE_WARMING = 1.25
_EARLY_STEPS = 16
_PAUSE_IN_STEPS = 2.0
_SEVERAL_STEPS = 2.0
_ROUNDING = 1.01
_UNBROKEN_SHARE = 0.95
_LONGEST_SPAN_S = 600.0
_SPANS_KEPT = 4096
_SLOWEST_KEPT = 64

Regions = dict[Site, RegionStats]


def merge_into(regions: Regions, site: Site, stats: RegionStats) -> None:
    if (known := regions.setdefault(site, stats)) is not stats:
        known.merge(stats)


@dataclass(slots=True)
class StepWindow:
    """A process's points, up to and including the next one in which steps ended."""

    batch: StepBatch = field(default_factory=StepBatch)
    regions: Regions = field(default_factory=dict)
    readings: dict[str, tuple[int | None, float]] = field(default_factory=dict)  # step, and MiB
    gpus: set[str] = field(default_factory=set)  # that have reported on its steps
    stacks: Stacks = field(default_factory=dict)

    def takes(self, point: Point, gpu: str) -> bool:
        """Once its steps have ended, it takes only the points that other GPUs have of them."""
        if not self.batch.count:
            return True
        return bool(point.steps and point.steps.last == self.batch.last and gpu not in self.gpus)

    def add(self, point: Point, gpu: str) -> None:
        """All but its regions."""
        batch = self.batch
        if batch.count:
            self.gpus.add(gpu)
        if training := point.throughput.get(""):
            batch.counted_ms += training.seconds * 1e3
            for name, amount in training.counts.items():
                batch.counts[name] += amount
        if point.at_step_end and point.allocator and gpu:
            self.readings[gpu] = point.read_after_step, point.allocator.allocated_mib
        if point.at_step_end and point.rss_mib:  # a mapped data set grows it, and is no leak
            self.readings[RSS] = point.read_after_step, point.rss_mib - (point.shared_mib or 0)
        if point.probed:
            self._add_probed(point.probed)
        gc = point.pauses
        if gc and gc.in_steps_max_ms >= LONG_PAUSE_MS:
            batch.long_gc_ms += gc.in_steps_ms
            batch.longest_gc_ms = max(batch.longest_gc_ms, gc.in_steps_max_ms)

    def _add_probed(self, probed: Probed) -> None:
        stacks = {stack: time for stack, time in probed.stacks.items() if stack.scope == "step"}
        add_stacks(self.stacks, stacks)
        holding = (
            (s.own[0], t.ms) for s, t in stacks.items() if s.own and s.is_queue_empty is not False
        )
        self.batch.add_lines(ms_of(stacks), holding)
        if resources := probed.resources:
            self.batch.cpu_s += resources.cores * resources.span_s
            self.batch.preempted_s += resources.preempted * resources.span_s
            crowded = min(resources.preempted, resources.children_cores)
            self.batch.crowded_s += crowded * resources.span_s
            self.batch.cpu_span_s += resources.span_s
            self.batch.in_steps_s += resources.in_steps * resources.span_s
            if resources.children:
                self.readings[CHILDREN] = resources.step, resources.children_mib

    @property
    def loops(self) -> list[Site]:
        return [s for s, stats in self.regions.items() if s.kind == "step" and stats.host_ms.weight]

    def pace_ms(self, loop: Site | None) -> float:
        """The mean step. Where the steps are of several loops, that of `loop`."""
        if len(loops := self.loops) < 2 or loop is None or loop not in loops:
            return self.batch.step_ms
        return _step_ms(self.regions[loop]) or self.batch.step_ms

    def note_steps(self, steps: Steps, stats: RegionStats) -> None:
        batch = self.batch
        batch.count, batch.first, batch.last = steps.count, steps.first, steps.last
        batch.began, batch.ended = steps.began, steps.ended
        batch.slowest, batch.slowest_ms = steps.slowest, steps.slowest_ms
        host_ms = stats.host_ms.mean or (steps.ended - steps.began) * 1e3 / steps.count
        ms = _step_ms(stats) or host_ms
        batch.step = BatchTime(ms * steps.count, host_ms * steps.count, ms, ms)


def _step_ms(stats: RegionStats) -> float | None:
    return (None if stats.gpu_ms.is_sampled else stats.gpu_ms.mean) or stats.host_ms.mean


def _steps_of_all_loops(point: Point) -> RegionStats:
    loops = [stats for s, stats in point.regions.items() if s.kind == "step" and s.in_training_step]
    if len(loops) == 1:
        return loops[0]
    total = RegionStats()
    for stats in loops:
        total.merge(stats)
    return total


def _warm_up_length(windows: Sequence[StepWindow]) -> int:
    """The first batch, any slow one within the first few steps, and slow ones right after those.

    It ends before a pause that comes later than those steps, and is no more than half of a run.
    """
    batches, first_loop = [window.batch for window in windows], next(iter(windows[0].loops), None)
    paces_ms = [window.pace_ms(first_loop) for window in windows]
    length, steps_before = min(len(batches) - 1, 1), 0
    half = sum(batch.count for batch in batches) / 2
    for number, batch in enumerate(batches[: min(len(batches) - 1, _WINDOWS_TO_JUDGE_BY // 2)]):
        has_pause = batch.slowest_ms > _PAUSE_IN_STEPS * paces_ms[number]
        is_late = steps_before + batch.slowest - batch.first >= _EARLY_STEPS
        if (has_pause and is_late) or steps_before + batch.count > half:
            break
        usual_ms = statistics.median(paces_ms[number + 1 :])
        is_slow = paces_ms[number] > _SLOWER_WHILE_WARMING * usual_ms
        if is_slow and (number == length or steps_before < _EARLY_STEPS):
            length = number + 1
        steps_before += batch.count
    return length


class StepLog:
    """A rank's training steps and its other regions, summed from its points in order."""

    def __init__(self, series: StepSeries, *, from_the_start: bool) -> None:
        self.began: float | None = None  # the first step, of the warm-up too
        self.last_step: int | None = None
        self.warm_up: list[StepBatch] = []
        self.includes_warm_up = False  # the run was too short to leave it out
        self.outside: Regions = {}  # those of phases, and those that lie in no step
        self.before_steps: Regions = {}  # those of them that ended before the first step did
        # These leave the warm-up out.
        self.series = series
        self.steady = StepBatch()  # the sum of the series, once closed
        self.regions: Regions = {}
        self.spans: list[Period] = []  # in which there was nothing but steps
        self.loops = NumberedLoops()
        self.stacks: Stacks = {}
        self.slowest: list[tuple[float, int]] = []  # a heap of host times, each with its step
        self._window = StepWindow()
        self._opening: list[StepWindow] | None = [] if from_the_start else None
        self._steady_count = 0

    def add(self, point: Point, gpu: str) -> None:
        if not self._window.takes(point, gpu):
            self._end_window()
        window = self._window
        if point.steps and (stats := _steps_of_all_loops(point)).calls:
            window.note_steps(point.steps, stats)
        for site, stats in point.regions.items():
            if site.in_training_step:
                merge_into(window.regions, self.loops.in_first(site), stats)
            else:
                if self.began is None:
                    self.before_steps.setdefault(site, RegionStats()).merge(stats)
                merge_into(self.outside, site, stats)
        window.add(point, gpu)
        if (batch := window.batch).count:
            self.began, self.last_step = self.began or batch.began, batch.last

    @property
    def has_several_loops(self) -> bool:
        return sum(site.kind == "step" for site in self.regions) > 1

    def amount_per_step(self, name: str) -> float:
        """Without the warm-up, unless one count stands for many steps, as an epoch's does."""
        amount = self.steady.counts[name] / self.steady.count
        if not self.warm_up:
            return amount
        first, whole = self.warm_up[0], merged([*self.warm_up, self.steady])
        if 0 < first.counts.get(name, 0) / first.count <= _SEVERAL_STEPS * amount:
            return amount
        return whole.counts[name] / whole.count

    def close(self) -> None:
        if self._window.batch.count:
            self._end_window()
        self._end_warm_up()
        self.steady = merged(self.series.batches())
        if self.steady.count:
            self.steady.add_counts(self._window.batch)  # those made after the last step
        for site, stats in self._window.regions.items():
            if self.began is None:  # a first step that never ended
                merge_into(self.outside, site, stats)
            elif not stats.calls:  # the histograms that a long run writes at its end
                merge_into(self.regions, site, stats)

    def _end_window(self) -> None:
        window, self._window = self._window, StepWindow()
        if self._opening is None:
            self._add_steady(window)
        else:
            self._opening.append(window)
            if len(self._opening) == _WINDOWS_TO_JUDGE_BY:
                self._end_warm_up()

    def _end_warm_up(self) -> None:
        windows, self._opening = self._opening, None
        if windows:
            self.includes_warm_up = len(windows) == 1
            for window in windows[: _warm_up_length(windows)]:
                window.batch.add_regions(window.regions, window.batch.count)
                self.warm_up.append(window.batch)
            for window in windows[len(self.warm_up) :]:
                self._add_steady(window)

    def _add_steady(self, window: StepWindow) -> None:
        batch = window.batch
        self._steady_count += batch.count
        if batch.longest_gc_ms > _ROUNDING * batch.slowest_ms:  # no step can have held it
            batch.long_gc_ms = batch.longest_gc_ms = 0.0
        for site, stats in window.regions.items():
            merge_into(self.regions, site, stats)
        for name, (step, mib) in window.readings.items():
            steps_ago = 0 if step is None else batch.last - step
            if steps_ago < self._steady_count:
                batch.levels[name] = self._steady_count - steps_ago, mib
        add_stacks(self.stacks, window.stacks)
        keep = heapq.heappush if len(self.slowest) < _SLOWEST_KEPT else heapq.heappushpop
        keep(self.slowest, (batch.slowest_ms, batch.slowest))
        self._extend_span(batch)
        self.series.add(batch, window.regions)

    def _extend_span(self, batch: StepBatch) -> None:
        length_s = max(batch.ended - batch.began, 0.0)
        if batch.step.host_ms / 1e3 < _UNBROKEN_SHARE * length_s:  # a phase, or between loops
            return
        began, slack_s = batch.began, (1 - _UNBROKEN_SHARE) * length_s
        span = self.spans[-1] if self.spans else Period()
        if abs(began - span.until) <= slack_s and span.length_s < _LONGEST_SPAN_S:
            began = self.spans.pop().since
        elif len(self.spans) == _SPANS_KEPT:  # the longer half holds most of the daemon's samples
            self.spans = sorted(self.spans, key=lambda span: span.length_s)[_SPANS_KEPT // 2 :]
        self.spans.append(Period(began, batch.ended))

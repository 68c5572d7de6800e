"""Cutting a run into points: one a step, with fast steps merged."""

import math
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from time import perf_counter

from gpumond.client.chart import Chart, Scalars
from gpumond.client.gpus import Gpu, Gpus
from gpumond.client.journal import FULL_DETAIL_POINTS, Journal
from gpumond.client.memory import Levels, read_levels
from gpumond.client.notices import Notices
from gpumond.client.pauses import PauseWatch
from gpumond.client.spans import Span
from gpumond.model.client_tags import level_scalars
from gpumond.model.points import Ending, Point, Steps, Throughput
from gpumond.model.region_stats import RegionStats, Site

EARLY_SPACING_S = 1.0
LATE_SPACING_S = 2.0  # at one a second, five regions would outgrow 50 MB a day
WARM_UP_ENDS = (1, 8)  # points end after so many steps too, so that a report can leave those out
MAX_HELD_S = 4.2  # above the longest window; with two polls, under the 5 s that a kill may lose


@dataclass
class _Window:
    """What no point holds yet. Times are readings of `perf_counter`."""

    regions: dict[Gpu | None, dict[Site, RegionStats]] = field(default_factory=dict)
    throughput: dict[str, Throughput] = field(default_factory=lambda: defaultdict(Throughput))
    held_since: float | None = None
    began: float = math.inf
    ended: float = -math.inf
    steps: int = 0
    step_ends: tuple[Span, Span, Span] | None = None  # the first, the last and the slowest


class Series:
    def __init__(self, gpus: Gpus, notices: Notices) -> None:
        self.journal: Journal | None = None
        self.chart = Chart()
        self.pauses = PauseWatch()
        self.levels: Levels | None = None  # the latest that were read between steps
        self._gpus = gpus
        self._notices = notices
        self._window = _Window()
        self._newest: dict[str, float] = {}
        self._points = self._steps_ended = 0
        self._step: int | None = None  # what points are drawn at, once there are steps
        self._window_origin: int | None = None  # the step after the last point's last

    @property
    def has_points(self) -> bool:
        return self._points > 0

    def metrics(self) -> dict[str, float]:
        return self._newest | _flat(self.chart.preview(self._home))

    def add(self, gpu: Gpu | None, site: Site, stats: RegionStats, *, whole: bool) -> None:
        regions = self._holding().regions.setdefault(gpu or self._home, defaultdict(RegionStats))
        regions[site].merge(stats)
        self.chart.add(gpu, site, stats, whole=whole)

    def cover(self, began: float, ended: float) -> None:
        window = self._window
        window.began, window.ended = min(window.began, began), max(window.ended, ended)

    def count(self, phase: str, seconds: float, counts: Mapping[str, float]) -> None:
        self._holding().throughput[phase].add(seconds, counts)
        self.chart.throughput[phase].add(seconds, counts)

    def steps_begin(self, step: int) -> None:
        """From here on the axis is the training step, and no longer counts points."""
        if self._step is None:
            self._step = step

    def step_ended(self, span: Span) -> bool:
        """Whether this training step ends a window: a power of two of them, aligned to itself."""
        window, step = self._window, span.step or 0
        first, _, slowest = window.step_ends or (span, span, span)
        window.step_ends = first, span, span if span.host_ms > slowest.host_ms else slowest
        window.steps += 1
        self._step = max(self._step or 0, step)
        self._steps_ended += 1
        if self._steps_ended in WARM_UP_ENDS:
            return True
        origin = self._window_origin
        if origin is None or origin > step:
            origin = self._window_origin = first.step or 0
        steps_wanted = self._spacing_s * (step + 1 - origin) / max(span.ended - first.began, 1e-9)
        size = 1 << max(math.ceil(steps_wanted) - 1, 0).bit_length()
        return (step + 1) // size > origin // size

    def tick(self) -> None:
        """Write what has been held for long enough."""
        if self.journal is not None:
            self.journal.identity.refresh()
        held_since = self._window.held_since
        limit_s = self._spacing_s if self._step is None else MAX_HELD_S
        if held_since is not None and perf_counter() - held_since >= limit_s:
            self.write_point()

    def write_point(self, *, final: bool = False) -> None:
        window, self._window = self._window, _Window()
        if window.held_since is None and not (final and self.has_points):
            return
        step = self._points if self._step is None else self._step
        if window.step_ends:
            self._window_origin = step + 1
            if self.chart.would_hide(step):
                self._next_part(Ending())
        waits = self._step is not None and not final
        scalars = self.chart.draw(step, self._home, wait_for_phases=waits)
        points = {} if window.held_since is None else self._points_of(window, final)
        for gpu, point in points.items():
            scalars[gpu].update(level_scalars(point.allocator, point.rss_mib, point.pauses))
        self._points += 1
        is_new = window.step_ends or (self._step is None and points)
        self._newest = ({} if is_new else self._newest) | _flat(scalars)
        if self.journal is not None:
            for gpu in points.keys() | scalars.keys():
                self.journal.write(gpu, step, scalars[gpu], points.get(gpu))

    def restart(self) -> None:
        self._end(Ending())
        self._newest = {}

    def close(self, ending: Ending) -> None:
        self.pauses.stop()
        self._end(ending)

    def _end(self, ending: Ending) -> None:
        self.write_point(final=True)
        self._next_part(ending)
        self.chart = Chart()
        self._points = self._steps_ended = 0
        self._step = self._window_origin = None

    def _next_part(self, ending: Ending) -> None:
        self.chart.forget_drawn()
        if self.journal is not None:
            self.journal.next_part(ending)

    @property
    def _spacing_s(self) -> float:
        return EARLY_SPACING_S if self._points < FULL_DETAIL_POINTS else LATE_SPACING_S

    @property
    def _home(self) -> Gpu | None:
        """The GPU whose run also takes what belongs to none."""
        return next(iter(self._gpus.used.values()), None)

    def _holding(self) -> _Window:
        if self._window.held_since is None:
            self._window.held_since = perf_counter()
        return self._window

    def _levels_of(self, window: _Window, final: bool) -> Levels:
        """Memory swings within a step, so a reading between steps stands until the next one."""
        between = self.levels if window.step_ends else None
        if between and not final:
            return between
        with self._notices.isolating("read memory"):
            now = read_levels(self._gpus)
            return between.with_counters_of(now) if between else now
        return between or Levels({}, None)

    def _points_of(self, window: _Window, final: bool) -> dict[Gpu | None, Point]:
        now, home = perf_counter(), self._home
        to_unix = time.time() - now
        levels = self._levels_of(window, final)
        regions = window.regions
        regions.setdefault(home, defaultdict(RegionStats))
        for site, stats in regions.pop(None, {}).items() if home else ():  # from before CUDA
            regions[home][site].merge(stats)
        return {
            gpu: Point(
                began=min(window.began, now) + to_unix,
                ended=(window.ended if math.isfinite(window.ended) else now) + to_unix,
                regions=regions[gpu],
                steps=_steps(window, to_unix),
                throughput=window.throughput if gpu is home else {},
                allocator=levels.allocators.get(gpu) if gpu else None,
                rss_mib=levels.rss_mib if gpu is home else None,
                at_step_end=levels.after_step is not None,
                pauses=self.pauses.take() if gpu is home else None,
                read_after_step=levels.after_step,
                shared_mib=levels.shared_mib if gpu is home else None,
            )
            for gpu in regions
        }


def _steps(window: _Window, to_unix: float) -> Steps | None:
    if window.step_ends is None:
        return None
    first, last, slowest = window.step_ends
    return Steps(
        first=first.step or 0,
        last=last.step or 0,
        count=window.steps,
        began=first.began + to_unix,
        ended=last.ended + to_unix,
        slowest=slowest.step or 0,
        slowest_ms=slowest.host_ms,
    )


def _flat(scalars: Scalars) -> dict[str, float]:
    """Where GPUs share a tag, the first GPU's value stands."""
    return {tag: value for run in reversed(scalars.values()) for tag, value in run.items()}

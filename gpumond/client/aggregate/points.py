"""Cutting a run into points: one a step, with fast steps merged."""

import math
from dataclasses import replace

from gpumond.client.aggregate.probed import ProbeSums
from gpumond.client.aggregate.scalars import PendingScalars, flattened
from gpumond.client.aggregate.totals import Totals, merged, regrouped
from gpumond.client.aggregate.window import Window
from gpumond.client.aggregate.writer import JobWriter
from gpumond.client.cuda.streams import Device, Streams
from gpumond.client.record.marks import End, MemoryLevels
from gpumond.client.record.memory import read_levels
from gpumond.client.system import System
from gpumond.client.warnings import Warnings
from gpumond.model.metrics.client_tags import level_scalars
from gpumond.model.points import Ending, Pauses, Point, StepSource, standing_of
from gpumond.model.region_stats import RegionStats, Site

EARLY_SPACING_S = 1.0
LATE_SPACING_S = 2.0  # at one a second, five regions would outgrow 50 MB a day
WARM_UP_ENDS = (1, 8)  # points end after so many steps too, so that a report can leave those out
MAX_HELD_S = 4.2  # above the longest window; with two polls, under the 5 s that a kill may lose


class PointMaker:
    """Ends the window when a point is due, and hands that point to the writer."""

    def __init__(self, system: System, streams: Streams, warnings: Warnings) -> None:
        self.window = Window()
        self.writer: JobWriter | None = None
        self.pauses = Pauses()  # since the last point
        self.probes = ProbeSums()
        self.levels: MemoryLevels | None = None  # the latest that were read between steps
        self.count = 0  # of points in this log directory
        self.is_capturing = False  # the window's training steps are then only counted
        self._system = system
        self._streams = streams
        self._warnings = warnings
        self._earlier = Totals()  # of the windows that have ended
        self._scalars = PendingScalars()
        self._newest: dict[str, float] = {}
        self._held_since: float | None = None
        self._source: StepSource | None = None
        self._spacing_s = EARLY_SPACING_S
        self._steps_ended = 0
        self._step: int | None = None  # what points are drawn at, once there are steps
        self._window_origin: int | None = None  # the step after the last point's last

    def totals(self) -> Totals:
        return merged(self._earlier, self._totals_of(self.window))

    def metrics(self) -> dict[str, float]:
        preview = self._scalars.preview(self._drawn_of(self.window), self._streams.first_device)
        return self._newest | flattened(preview)

    def steps_begin(self, step: int) -> None:
        """From here on the axis is the training step, and no longer counts points."""
        if self._step is None:
            self._step = step

    def change_source(self, source: StepSource | None) -> None:
        """What is held of a lower standing would not count, so it is not written."""
        if standing_of(source) > standing_of(self._source):
            self.window = Window()
        self._source = source

    def training_step_ended(self, end: End) -> None:
        """A window is a power of two of steps, aligned to that power."""
        start, ended, host_ms, _, _ = end
        first, step = self.window.training_step_ended(start, ended, host_ms), start.step or 0
        self.probes.last_step = end
        if self.probes.waiting:
            self.probes.place_samples()
        if self._step is None or step > self._step:
            self._step = step
        self._steps_ended += 1
        origin = self._window_origin
        if origin is None or origin > step:
            origin = self._window_origin = min(first.step or 0, step)  # threads' steps may cross
        size = 1 << (origin ^ step + 1).bit_length() - 1  # the largest of which an edge was passed
        step_s = (ended - first.began) / (step + 1 - origin)
        if size * step_s >= self._spacing_s or self._steps_ended in WARM_UP_ENDS:
            self.write()

    def write_if_overdue(self) -> None:
        now = self._system.clock()
        if self._held_since is None and not self.window.is_empty:
            self._held_since = now
        limit_s = self._spacing_s if self._step is None else MAX_HELD_S
        if self._held_since is not None and now - self._held_since >= limit_s:
            self.write()

    def write(self, *, final: bool = False) -> None:
        window, self.window, self._held_since = self.window, Window(), None
        if window.is_empty and not (final and self.count):
            return
        totals = self._totals_of(window)
        self._earlier.merge(totals)
        self._scalars.totals.merge(self._drawn_of(window))
        step = self.count if self._step is None else self._step
        if window.first_step is not None:
            self._window_origin = step + 1
            if self._scalars.would_hide(step):
                self._next_directory(Ending())
        wait_for_phases = self._step is not None and not final
        first_device = self._streams.first_device
        scalars = self._scalars.draw(step, first_device, wait_for_phases=wait_for_phases)
        points = {} if window.is_empty else self._points(window, totals, final)
        for device, point in points.items():
            scalars[device].update(level_scalars(point.allocator, point.rss_mib, point.pauses))
        is_empty = not points
        probed = None
        if final or not self.is_capturing:
            probed = self.probes.take(is_last=final, has_steps=self._step is not None)
        if probed:
            now = self._system.unix_time()
            point = points.get(first_device) or Point(now, now, {}, source=self._source)
            points[first_device] = replace(point, probed=probed)
        self.count += 1
        if self.count >= self._system.full_detail_points:
            self._spacing_s = LATE_SPACING_S
        has_timed_steps = window.first_step is not None and not self.is_capturing
        if has_timed_steps or (self._step is None and not is_empty):
            self._newest = {}
        self._newest |= flattened(scalars)
        if self.writer is not None:
            for device in points.keys() | scalars.keys():
                self.writer.write(device, step, scalars[device], points.get(device))

    def end_directory(self, ending: Ending) -> None:
        """Write all that is held. What follows goes to a new directory."""
        self.write(final=True)
        self._next_directory(ending)
        self._scalars = PendingScalars()
        self._spacing_s = EARLY_SPACING_S
        self.count = self._steps_ended = 0
        self._step = self._window_origin = None

    def restart(self, *, keep_totals: bool) -> None:
        self.end_directory(Ending())
        self._newest = {}
        if not keep_totals:
            self._earlier = Totals()

    def _totals_of(self, window: Window) -> Totals:
        if not self.is_capturing:
            return window.totals()
        usual_s = self._earlier.training_s / max(self._earlier.training_steps, 1)
        return window.totals().with_steps_only_counted(usual_s)

    def _drawn_of(self, window: Window) -> Totals:
        return window.totals().outside_steps() if self.is_capturing else window.totals()

    def _next_directory(self, ending: Ending) -> None:
        self._scalars.forget_drawn()
        if self.writer is not None:
            self.writer.end_runs(ending)

    def _levels(self, window: Window, final: bool) -> MemoryLevels:
        """Memory swings within a step, so a reading between steps stands until the next one."""
        between = None if window.first_step is None else self.levels
        if between is not None and not final:
            return between
        with self._warnings.isolating("read memory"):
            now = read_levels(self._system, self._streams.devices.values())
            return now if between is None else _with_later_counters(between, now)
        return between or MemoryLevels({})

    def _points(self, window: Window, totals: Totals, final: bool) -> dict[Device | None, Point]:
        now, first_device = self._system.clock(), self._streams.first_device
        to_unix_time = self._system.unix_time() - now
        levels = self._levels(window, final)
        by_run = regrouped(totals.all_regions(), lambda d, site: (d or first_device, site))
        regions: dict[Device | None, dict[Site, RegionStats]] = {first_device: {}}
        for (device, site), stats in by_run.items():
            regions.setdefault(device, {})[site] = stats
        points = {
            device: Point(
                began=min(window.began, now) + to_unix_time,
                ended=(window.ended if math.isfinite(window.ended) else now) + to_unix_time,
                regions=regions[device],
                steps=window.steps(to_unix_time),
                allocator=levels.allocators.get(device) if device else None,
                at_step_end=levels.after_step is not None,
                read_after_step=levels.after_step,
                source=self._source,
                captured_s=window.totals().training_s if self.is_capturing else None,
            )
            for device in regions
        }
        points[first_device] = replace(
            points[first_device],
            throughput=totals.throughput,
            rss_mib=levels.rss_mib,
            shared_mib=levels.shared_mib,
            pauses=self.pauses,
        )
        self.pauses = Pauses()
        return points


def _with_later_counters(levels: MemoryLevels, later: MemoryLevels) -> MemoryLevels:
    """The memory that was in use then, with the peaks and the retries that have come since."""
    allocators = {
        device: replace(now, allocated_mib=levels.allocators.get(device, now).allocated_mib)
        for device, now in later.allocators.items()
    }
    return replace(levels, allocators=allocators)

"""Gives every GPU at most one sample for each interval, whether or not its source delivers."""

import dataclasses
import math
from collections.abc import Callable, Mapping

from gpumond.daemon.supervisor import Connected
from gpumond.daemon.tracker import GpuTracker
from gpumond.model.catalogue import END, only
from gpumond.model.faults import Faults
from gpumond.model.samples import Sample
from gpumond.sources.host import HostReader
from gpumond.sources.owners import OwnerLookup
from gpumond.sources.schedule import POLL_S, SLOW_S, RateLimiter, now
from gpumond.sources.source import GpuReading, ProcessListing, SourceData, Xid


class SampleAssembler:
    def __init__(
        self,
        connection: Connected,
        *,
        first_step: int,
        previous_uuids: Mapping[int, str],
        host: HostReader,
        faults: Faults,
        wall_clock: Callable[[], float],
        emit: Callable[[Sample], None],
        on_complete: Callable[[], None],
    ) -> None:
        self.source = connection.source
        self.next_check_s = -math.inf
        self._schedule = connection.schedule
        self._first_step = first_step
        self._host = host
        self._wall_clock = wall_clock
        self._emit = emit
        self._on_complete = on_complete
        owner_of = OwnerLookup().of
        self._trackers = {
            gpu.index: GpuTracker(gpu, faults, owner_of, previous_uuids.get(gpu.index))
            for gpu in connection.gpus
        }
        self._ticks = dict.fromkeys(self._trackers, -1)
        self._complete_tick = -1  # the latest interval for which every GPU has had its sample
        self._behind = set(self._trackers)  # the GPUs that have no later sample
        self._skipped_tick = -1
        self._host_tick = -1
        self._host_limiter = RateLimiter(SLOW_S)
        self._sampling_s: float | None = None

    def reconnect(self, connection: Connected) -> None:
        self.source = connection.source
        for gpu in connection.gpus:
            self._trackers[gpu.index].gpu = gpu

    def add(self, data: SourceData) -> None:
        tracker = self._trackers[data.index]
        match data:
            case Xid():
                tracker.note_xid(data.code, self._wall_clock())
            case ProcessListing():
                tracker.process_tracker.note(data, self._wall_clock())
            case GpuReading() if data.tick > self._ticks[data.index]:  # else already marked down
                self._add_reading(tracker, data)

    def mark_silent_gpus(self, slowness_s: float) -> None:
        """Log each GPU as down for its latest overdue interval. Earlier ones stay empty."""
        schedule = self._schedule
        timeout_s = max(schedule.grace_s, slowness_s)
        overdue = schedule.last_tick(now() - timeout_s)
        if overdue > self._skipped_tick:
            cause = {"GPU": "the driver does not answer for it"}
            for index in self._trackers:
                self.add(GpuReading(index, overdue, schedule.interval_s, failing=cause))
        self.next_check_s = schedule.due(max(overdue, self._complete_tick) + 1) + timeout_s

    def skip_missed_intervals(self) -> None:
        """Mark no GPU down for a time when the daemon itself was suspended."""
        self._skipped_tick = self._schedule.last_tick(now() + POLL_S)  # sources need a moment

    def close(self) -> None:
        for index, tracker in self._trackers.items():
            if tracker.holds_xids:
                step = self._first_step + self._ticks[index] + 1
                self._emit(tracker.final_sample(step, self._wall_clock(), self.source))

    def _add_reading(self, tracker: GpuTracker, reading: GpuReading) -> None:
        schedule, tick = self._schedule, reading.tick
        if reading.first and tick and reading.span_s < schedule.interval_s / 2:
            # Sampling has just resumed, so means and peaks would cover too little of the interval.
            reading = dataclasses.replace(reading, values=only(reading.values, END))
        self._ticks[reading.index] = tick
        wall_time = self._wall_clock() - max(now() - schedule.due(tick), 0)
        self._emit(tracker.sample(reading, self._first_step + tick, wall_time, self.source))
        if reading.sampling_s is not None:
            self._sampling_s = max(self._sampling_s or 0, reading.sampling_s)
        self._add_host(max(tick, schedule.last_tick(now())))
        self._behind.discard(reading.index)
        if not self._behind:
            self._complete_tick = min(self._ticks.values())
            self._behind = {i for i, last in self._ticks.items() if last == self._complete_tick}
            self._on_complete()

    def _add_host(self, tick: int) -> None:
        if tick > self._host_tick and self._host_limiter.is_due():
            self._host_tick = tick
            span_s, values = self._host.read()
            if self._sampling_s is not None:
                values["daemon/sampling_ms"], self._sampling_s = 1000 * self._sampling_s, None
            step = self._first_step + tick
            self._emit(Sample(None, step, self._wall_clock(), span_s, "psutil", values))

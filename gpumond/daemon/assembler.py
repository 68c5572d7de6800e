"""Gives every GPU at most one sample for each interval, whether or not its source delivers."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping

from gpumond.daemon.supervisor import Connected
from gpumond.daemon.tracker import GpuTracker
from gpumond.model.faults import Faults
from gpumond.model.metrics.catalogue import END, only
from gpumond.model.samples import GpuKey, Process, Sample
from gpumond.sources.host import HostReader
from gpumond.sources.owners import OwnerLookup
from gpumond.sources.schedule import POLL_S, SLOW_S, RateLimiter, now
from gpumond.sources.source import GpuReading, LayoutChanged, ProcessListing, SourceData, Xid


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
        self._faults = faults
        self._owner_of = OwnerLookup().of
        self._trackers: dict[GpuKey, GpuTracker] = {}
        for gpu in connection.gpus:
            previous_uuid = None if gpu.instance else previous_uuids.get(gpu.index)
            self._trackers[gpu.key] = GpuTracker(gpu, faults, self._owner_of, previous_uuid)
        self._ticks = dict.fromkeys(self._trackers, -1)  # of removed instances too: they may return
        self._complete_tick = -1  # the latest interval for which every GPU has had its sample
        self._behind = set(self._trackers)  # the GPUs that have no later sample
        self._skipped_tick = -1
        self._host_tick = -1
        self._host_limiter = RateLimiter(SLOW_S)
        self._sampling_s: float | None = None

    def reconnect(self, connection: Connected) -> None:
        self.source = connection.source
        self._remove(self._trackers.keys() - {gpu.key for gpu in connection.gpus})
        for gpu in connection.gpus:
            if gpu.key not in self._trackers:
                self._trackers[gpu.key] = GpuTracker(gpu, self._faults, self._owner_of, None)
                last_tick = self._schedule.last_tick(now())
                self._ticks[gpu.key] = max(self._ticks.get(gpu.key, -1), last_tick)
                self._faults.say(f"GPU {gpu.label} is new: {gpu.name}, {gpu.uuid}.")
            self._trackers[gpu.key].gpu = gpu

    def add(self, data: SourceData) -> None:
        if isinstance(data, LayoutChanged):
            self._remove(self._trackers.keys() & data.removed)
            return
        tracker = self._trackers.get(data.key)
        if tracker is None:  # an instance that has been removed
            return
        match data:
            case Xid():
                processes = self._processes_under(data)
                tracker.note_xid(data.code, self._wall_clock(), data.gpu_instance, processes)
            case ProcessListing():
                tracker.process_tracker.note(data, self._wall_clock())
            case GpuReading() if data.tick > self._ticks[data.key]:  # else already marked down
                self._add_reading(tracker, data)

    def mark_silent_gpus(self, slowness_s: float) -> None:
        """Log each GPU as down for its latest overdue interval. Earlier ones stay empty."""
        schedule = self._schedule
        timeout_s = max(schedule.grace_s, slowness_s)
        overdue = schedule.last_tick(now() - timeout_s)
        if overdue > self._skipped_tick:
            cause = {"GPU": "the driver does not answer for it"}
            for key in self._trackers:
                self.add(GpuReading(key, overdue, schedule.interval_s, failing=cause))
        self.next_check_s = schedule.due(max(overdue, self._complete_tick) + 1) + timeout_s

    def skip_missed_intervals(self) -> None:
        """Mark no GPU down for a time when the daemon itself was suspended."""
        self._skipped_tick = self._schedule.last_tick(now() + POLL_S)  # sources need a moment

    def close(self) -> None:
        for key, tracker in self._trackers.items():
            if tracker.holds_xids:
                step = self._first_step + self._ticks[key] + 1
                self._emit(tracker.final_sample(step, self._wall_clock(), self.source))

    def _remove(self, keys: Iterable[GpuKey]) -> None:
        for key in keys:
            self._ticks[key] += 1
            step, tracker = self._first_step + self._ticks[key], self._trackers.pop(key)
            self._emit(tracker.removal_sample(step, self._wall_clock(), self.source))
            self._note_sampled(key)

    def _processes_under(self, xid: Xid) -> list[Process]:
        """Those last listed on the card that had it or, if it was an instance, on that."""
        return [
            process
            for tracker in self._trackers.values()
            if tracker.gpu.place[:2] == (xid.key, xid.gpu_instance)
            for process in tracker.process_tracker.computing
        ]

    def _add_reading(self, tracker: GpuTracker, reading: GpuReading) -> None:
        schedule, tick = self._schedule, reading.tick
        if reading.first and tick and reading.span_s < schedule.interval_s / 2:
            # Sampling has just resumed, so means and peaks would cover too little of the interval.
            reading = dataclasses.replace(reading, values=only(reading.values, END))
        self._ticks[reading.key] = tick
        wall_time = self._wall_clock() - max(now() - schedule.due(tick), 0)
        self._emit(tracker.sample(reading, self._first_step + tick, wall_time, self.source))
        if reading.sampling_s is not None:
            self._sampling_s = max(self._sampling_s or 0, reading.sampling_s)
        self._add_host(max(tick, schedule.last_tick(now())))
        self._note_sampled(reading.key)

    def _note_sampled(self, key: GpuKey) -> None:
        self._behind.discard(key)
        if not self._behind:
            self._complete_tick = min(self._ticks[each] for each in self._trackers)
            self._behind = {k for k in self._trackers if self._ticks[k] == self._complete_tick}
            self._on_complete()

    def _add_host(self, tick: int) -> None:
        if tick > self._host_tick and self._host_limiter.is_due():
            self._host_tick = tick
            span_s, values = self._host.read()
            if self._sampling_s is not None:
                values["daemon/sampling_ms"], self._sampling_s = 1000 * self._sampling_s, None
            step = self._first_step + tick
            self._emit(Sample(None, step, self._wall_clock(), span_s, "psutil", values))

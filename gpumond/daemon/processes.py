"""Tracking the processes of one GPU from one listing to the next."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable

from gpumond.model.metrics.catalogue import PROCESS_SLOTS, SLOT_METRICS, slot_tag
from gpumond.model.samples import Owner, Process
from gpumond.sources.schedule import POLL_S, SLOW_S, now
from gpumond.sources.source import GpuReading, ProcessListing

_IDLE_BELOW_PERCENT = 0.1
_STALE_AFTER_S = 3 * SLOW_S

Processes = tuple[Process, ...]


@dataclasses.dataclass
class _Activity:
    """What the GPU and its processes have done since a sample last listed the processes."""

    span_s: float = 0.0
    gpu_worked: bool | None = False
    listed_at_s: float | None = None
    listed_s: float = 0.0
    busy_s: dict[int, float] = dataclasses.field(default_factory=lambda: defaultdict(float))
    measured: dict[int, bool] = dataclasses.field(default_factory=dict)  # in every listing, by PID

    def utilization(self, pid: int) -> float | None:
        return 100 * self.busy_s[pid] / self.listed_s if self.measured.get(pid) else None


class ProcessTracker:
    """One GPU's processes, each with its owner, its idle time and, if one is free, a chart slot."""

    def __init__(self, owner_of: Callable[[int], Owner]) -> None:
        self._owner_of = owner_of
        self._known: dict[int, Process] = {}
        self._idle_before_s: dict[int, float] = {}  # by PID, kept while idleness is unknown
        self._started: list[Process] = []
        self._exited: list[Process] = []
        self._activity = _Activity()
        self._filled: frozenset[str] = frozenset()  # as in the latest listing

    @property
    def computing(self) -> list[Process]:
        return [process for process in self._known.values() if process.compute]

    def note(self, listing: ProcessListing, wall_time: float) -> None:
        if listing.failed & self._filled:
            return  # half a list would make the other half seem to exit
        self._filled = listing.filled
        activity = self._activity
        activity.listed_at_s, activity.listed_s = now(), activity.listed_s + listing.span_s
        gone = self._known.keys() - {process.pid for process in listing.processes}
        self._exited += [self._known.pop(pid) for pid in sorted(gone)]
        for process in listing.processes:
            known = self._known.get(process.pid) or self._register(process, wall_time)
            self._known[process.pid] = dataclasses.replace(
                known, memory_mib=process.memory_mib, last_seen=wall_time
            )
            so_far = activity.measured.get(process.pid, True)
            activity.measured[process.pid] = so_far and process.utilization is not None
            activity.busy_s[process.pid] += (process.utilization or 0) / 100 * listing.span_s

    def take(self, reading: GpuReading) -> tuple[Processes | None, Processes, Processes]:
        """The processes present (None if not listed recently), started, and exited."""
        activity = self._activity
        activity.span_s += reading.span_s
        utilization = reading.values.get("utilization")
        if utilization is None:
            activity.gpu_worked = activity.gpu_worked or None
        elif utilization >= _IDLE_BELOW_PERCENT:
            activity.gpu_worked = True
        if activity.listed_at_s is None:
            return None, (), ()
        started = tuple(self._started)
        exited = tuple(self._with_activity(process) for process in self._exited)
        self._known = {pid: self._with_activity(process) for pid, process in self._known.items()}
        self._started, self._exited, self._activity = [], [], _Activity()
        fresh = reading.values and now() - activity.listed_at_s < _STALE_AFTER_S
        return tuple(self._known.values()) if fresh else None, started, exited

    def _register(self, process: Process, wall_time: float) -> Process:
        free = set(range(PROCESS_SLOTS)) - {known.slot for known in self._known.values()}
        owner, slot = self._owner_of(process.pid), min(free, default=None)
        registered = dataclasses.replace(process, owner=owner, slot=slot, first_seen=wall_time)
        self._started.append(registered)
        return registered

    def _with_activity(self, process: Process) -> Process:
        pid, activity, span_s = process.pid, self._activity, self._activity.span_s
        if any(pid == other.pid for other in self._started):  # it was there for only part of it
            span_s = min(span_s, (process.last_seen or 0) - (process.first_seen or 0) + POLL_S)
        idle, before_s = self._was_idle(pid), self._idle_before_s.pop(pid, process.idle_s or 0.0)
        may_have_worked = activity.gpu_worked and not activity.measured.get(pid)
        if idle is None and not may_have_worked and self._known.get(pid) is process:
            self._idle_before_s[pid] = before_s
        idle_s = None
        if idle is not None:
            idle_s = before_s + span_s if idle else 0.0
        return dataclasses.replace(process, utilization=activity.utilization(pid), idle_s=idle_s)

    def _was_idle(self, pid: int) -> bool | None:
        """None if the GPU may have been busy and we cannot tell for which process."""
        activity = self._activity
        if activity.busy_s[pid]:
            return False
        if activity.gpu_worked is False:
            return True
        if activity.measured.get(pid) and any(activity.busy_s.values()):
            return True
        # The driver rounds light work down to 0%, so a lone process on a working GPU is not idle.
        alone = len(self._known) + len(self._exited) == 1
        return False if activity.gpu_worked and alone else None


def process_values(processes: Processes) -> dict[str, float]:
    values: dict[str, float] = {"processes/count": len(processes)}
    for process in processes:
        figures = zip(SLOT_METRICS, (process.memory_mib, process.utilization), strict=True)
        for metric, value in figures:
            if process.slot is not None and value is not None:
                values[slot_tag(metric, process.slot)] = value
    return values

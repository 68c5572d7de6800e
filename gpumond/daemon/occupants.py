"""Following the processes of one GPU from one listing to the next."""

import dataclasses
from collections.abc import Callable

from gpumond.model.catalogue import PROCESS_SLOTS, SLOT_METRICS, slot_tag
from gpumond.model.samples import Owner, Process
from gpumond.sources.schedule import POLL_S
from gpumond.sources.source import Reading

_IDLE_BELOW_PERCENT = 0.1

Processes = tuple[Process, ...]


class Occupants:
    """Gives each process its owner, a chart slot while one is free, and its idle time."""

    def __init__(self, owner_of: Callable[[int], Owner]) -> None:
        self._owner_of = owner_of
        self._known: dict[int, Process] = {}
        # The time since the last listing, and whether the GPU worked in it: None if unknown.
        self._span_s = 0.0
        self._gpu_worked: bool | None = False

    def update(self, reading: Reading) -> tuple[Processes | None, Processes, Processes]:
        """Those present, those that have started, and those that have exited."""
        self._note_work(reading)
        listed = reading.processes
        if listed is None:
            return None, (), ()
        gone = self._known.keys() - {process.pid for process in listed}
        exited = tuple(self._known.pop(pid) for pid in sorted(gone))
        started = tuple(self._admit(p) for p in listed if p.pid not in self._known)
        for process in listed:
            known = self._known[process.pid]
            span_s = min(self._span_s, POLL_S) if known in started else self._span_s
            idle = self._was_idle(process, listed)
            idle_s = None if idle is None else ((known.idle_s or 0) + span_s if idle else 0.0)
            self._known[process.pid] = dataclasses.replace(
                process, owner=known.owner, slot=known.slot, idle_s=idle_s
            )
        self._span_s, self._gpu_worked = 0.0, False
        return tuple(self._known.values()), started, exited

    def _note_work(self, reading: Reading) -> None:
        self._span_s += reading.span_s
        utilization = reading.values.get("utilization")
        if utilization is None:
            self._gpu_worked = self._gpu_worked or None
        elif utilization >= _IDLE_BELOW_PERCENT:
            self._gpu_worked = True

    def _admit(self, process: Process) -> Process:
        free = set(range(PROCESS_SLOTS)) - {known.slot for known in self._known.values()}
        slot = min(free, default=None)
        admitted = dataclasses.replace(process, owner=self._owner_of(process.pid), slot=slot)
        self._known[process.pid] = admitted
        return admitted

    def _was_idle(self, process: Process, listed: Processes) -> bool | None:
        """None where the GPU may have worked and nothing says for whom."""
        if process.utilization:
            return False
        if self._gpu_worked is False:
            return True
        if process.utilization == 0 and any(other.utilization for other in listed):
            return True
        # The driver rounds light work down to 0%, so a lone process on a working GPU is not idle.
        return False if self._gpu_worked and len(listed) == 1 else None


def process_values(processes: Processes) -> dict[str, float]:
    values: dict[str, float] = {"processes/count": len(processes)}
    for process in processes:
        figures = zip(SLOT_METRICS, (process.memory_mib, process.utilization), strict=True)
        for metric, value in figures:
            if process.slot is not None and value is not None:
                values[slot_tag(metric, process.slot)] = value
    return values

"""Following the processes of one GPU from sample to sample."""

import dataclasses
from collections.abc import Callable

from gpumond.model.catalogue import PROCESS_SLOTS, SLOT_METRICS, slot_tag
from gpumond.model.samples import PROCESS_UTILIZATION, Owner, Process
from gpumond.sources.schedule import POLL_S
from gpumond.sources.source import Reading

_IDLE_BELOW_PERCENT = 0.1

Processes = tuple[Process, ...]


class Occupants:
    """Gives each process its owner, a chart slot while one is free, and its idle time."""

    def __init__(self, owner_of: Callable[[int], Owner]) -> None:
        self._owner_of = owner_of
        self._known: dict[int, Process] = {}
        self._unjudged_s = 0.0  # since anything was known of each process's own work

    def update(self, reading: Reading) -> tuple[Processes | None, Processes, Processes]:
        """Those present, those that have started, and those that have exited."""
        self._unjudged_s += reading.span_s
        if reading.processes is None:
            if not _is_idle(reading):
                self._known = {
                    pid: dataclasses.replace(known, idle_s=None)
                    for pid, known in self._known.items()
                }
            return None, (), ()
        listed = {process.pid for process in reading.processes}
        exited = tuple(self._known.pop(pid) for pid in sorted(self._known.keys() - listed))
        started = tuple(self._admit(p) for p in reading.processes if p.pid not in self._known)
        judged = _is_idle(reading) or PROCESS_UTILIZATION not in reading.methods
        judged = judged or any(p.utilization is not None for p in reading.processes)
        for process in reading.processes:
            known = self._known[process.pid]
            span_s = min(self._unjudged_s, POLL_S) if known in started else self._unjudged_s
            idle_s = _idle_s(process, known, reading, span_s) if judged else known.idle_s
            self._known[process.pid] = dataclasses.replace(
                process, owner=known.owner, slot=known.slot, idle_s=idle_s
            )
        if judged:
            self._unjudged_s = 0.0
        return tuple(self._known.values()), started, exited

    def _admit(self, process: Process) -> Process:
        free = set(range(PROCESS_SLOTS)) - {known.slot for known in self._known.values()}
        slot = min(free, default=None)
        admitted = dataclasses.replace(process, owner=self._owner_of(process.pid), slot=slot)
        self._known[process.pid] = admitted
        return admitted


def process_values(processes: Processes) -> dict[str, float]:
    values: dict[str, float] = {"processes/count": len(processes)}
    for process in processes:
        for metric, value in zip(
            SLOT_METRICS, (process.memory_mib, process.utilization), strict=True
        ):
            if process.slot is not None and value is not None:
                values[slot_tag(metric, process.slot)] = value
    return values


def _is_idle(reading: Reading) -> bool:
    return reading.values.get("utilization", 100) < _IDLE_BELOW_PERCENT


def _idle_s(process: Process, known: Process, reading: Reading, span_s: float) -> float | None:
    """None where the GPU worked and the source cannot tell for whom."""
    if process.utilization:
        return 0.0
    if _is_idle(reading):
        return (known.idle_s or 0.0) + span_s
    others = [other for other in reading.processes or () if other.pid != process.pid]
    if process.utilization == 0 and any(other.utilization for other in others):
        return (known.idle_s or 0.0) + span_s
    # The driver rounds light work down to 0%, so a lone process on a working GPU is not idle.
    return 0.0 if "utilization" in reading.values and not others else None

"""Turning one GPU's readings into Samples, with an incident for each change in its health."""

import dataclasses
import sys
from collections.abc import Callable, Mapping, Sequence

from gpumond.daemon.processes import ProcessTracker, process_values
from gpumond.model.faults import Faults
from gpumond.model.samples import Gpu, Incident, Owner, Process, Sample, gpu_label
from gpumond.model.xid import APPLICATION_ERRORS, explain_xid
from gpumond.sources.source import GpuReading

_PROCESSES_NAMED = 3

_XidKey = tuple[int, int | None]  # the code, and the GPU instance that had it

# Tags whose rise is an incident, with the incident's kind and message.
_ERROR_COUNTS = {
    "ecc/uncorrected_errors": (
        "ecc",
        "has had {:.0f} uncorrectable memory errors since the driver loaded. Reset it.",
    ),
    "ecc/remap_pending": ("remap_pending", "needs a reset to replace a bad memory row."),
    "ecc/remap_failed": ("remap_failed", "could not replace a bad memory row. Have it checked."),
}


class GpuTracker:
    def __init__(
        self, gpu: Gpu, faults: Faults, owner_of: Callable[[int], Owner], previous_uuid: str | None
    ) -> None:
        self.gpu = gpu
        self._faults = faults
        self.process_tracker = ProcessTracker(owner_of)
        self._previous_uuid = previous_uuid
        self._up = True
        self._failing: Mapping[str, str] = {}
        self._levels = dict.fromkeys(_ERROR_COUNTS, 0.0)
        self._xids: dict[_XidKey, Incident] = {}
        self._recent_xids: set[_XidKey] = set()  # already announced in the last interval

    @property
    def holds_xids(self) -> bool:
        return bool(self._xids)

    def note_xid(
        self,
        code: int,
        wall_time: float,
        gpu_instance: int | None = None,
        processes: Sequence[Process] = (),
    ) -> None:
        """Repeats within an interval, of which there may be thousands, are one incident."""
        index, key = self.gpu.index, (code, gpu_instance)
        if first := self._xids.pop(key, None):  # so that the latest comes last
            self._xids[key] = dataclasses.replace(first, count=first.count + 1)
            return
        message = f"GPU {gpu_label(index, gpu_instance)} reports {explain_xid(code)}"
        if code in APPLICATION_ERRORS and processes:
            message += f" Last listed on it: {_named(processes)}."
        if key not in self._recent_xids:
            self._faults.say(message)
        self._xids[key] = Incident(
            "xid", index, wall_time, message, code, gpu_instance=gpu_instance
        )

    def sample(self, reading: GpuReading, step: int, wall_time: float, source: str) -> Sample:
        up = bool(reading.values)
        # Unpickled tags are new strings each time, which adds up when a full disk queues samples.
        values = {sys.intern(tag): value for tag, value in reading.values.items()}
        values["health/up"] = float(up)
        incidents = [*self._uuid_change(wall_time), *self._health_change(reading, wall_time)]
        if up:
            self._say_failures(reading.failing)
            incidents += self._new_errors(reading.values, wall_time)
        incidents += self._take_xids(values)
        processes, started, exited = self.process_tracker.take(reading)
        if processes is not None:
            values.update(process_values(processes))
        return Sample(
            self.gpu,
            step,
            wall_time,
            reading.span_s,
            source,
            values,
            reading.methods,
            {**reading.unsupported, **reading.failing},
            processes,
            started,
            exited,
            tuple(incidents),
        )

    def final_sample(self, step: int, wall_time: float, source: str) -> Sample:
        """A sample for the Xids that arrived after the last reading."""
        values: dict[str, float] = {}
        incidents = tuple(self._take_xids(values))
        return Sample(self.gpu, step, wall_time, 0.0, source, values, incidents=incidents)

    def removal_sample(self, step: int, wall_time: float, source: str) -> Sample:
        """The last of a MIG instance that has been destroyed."""
        self._say_failures({})
        detail = "is gone: the card's MIG layout has changed."
        incident = self._incident("mig_removed", wall_time, detail)
        if self._up:
            self._faults.say(incident.message)
        else:
            self._faults.clear((self.gpu.key, "down"), incident.message)
        return Sample(
            self.gpu, step, wall_time, 0.0, source, {}, incidents=(incident,), removed=True
        )

    def _take_xids(self, values: dict[str, float]) -> list[Incident]:
        self._recent_xids = set(self._xids)
        xids, self._xids = list(self._xids.values()), {}
        if xids:
            values["health/xid"] = sum(xid.count for xid in xids)
        return xids

    def _uuid_change(self, wall_time: float) -> list[Incident]:
        before, uuid = self._previous_uuid, self.gpu.uuid
        if uuid is None or before in (None, uuid):
            return []
        self._previous_uuid = uuid
        detail = f"is now the card {uuid}. Earlier points of gpu_{self.gpu.index} are of {before}."
        return [self._announce("gpu_changed", wall_time, detail)]

    def _health_change(self, reading: GpuReading, wall_time: float) -> list[Incident]:
        was_up, self._up = self._up, bool(reading.values)
        if self._up == was_up:
            return []
        key = (self.gpu.key, "down")
        if self._up:
            incident = self._incident("gpu_up", wall_time, "answers again.")
            self._faults.clear(key, incident.message)
        else:
            cause = next(iter(reading.failing.values()), "it gives no figures")
            incident = self._incident("gpu_down", wall_time, f"is down: {cause}.")
            self._faults.begin(key, incident.message)
        return [incident]

    def _say_failures(self, failing: Mapping[str, str]) -> None:
        key, label = self.gpu.key, self.gpu.label
        for name in self._failing.keys() - failing.keys():
            self._faults.clear((key, name), f"GPU {label}: {name} can be read again.")
        for name, cause in failing.items():
            self._faults.begin((key, name), f"GPU {label}: cannot read {name}: {cause}.")
        self._failing = failing

    def _new_errors(self, values: Mapping[str, float], wall_time: float) -> list[Incident]:
        incidents = []
        for tag, (kind, detail) in _ERROR_COUNTS.items():
            before, self._levels[tag] = self._levels[tag], values.get(tag, self._levels[tag])
            if self._levels[tag] > before:
                incidents.append(self._announce(kind, wall_time, detail.format(values[tag])))
        return incidents

    def _incident(self, kind: str, wall_time: float, detail: str) -> Incident:
        index, gpu_instance, _ = self.gpu.place
        message = f"GPU {self.gpu.label} {detail}"
        return Incident(kind, index, wall_time, message, gpu_instance=gpu_instance)

    def _announce(self, kind: str, wall_time: float, detail: str) -> Incident:
        incident = self._incident(kind, wall_time, detail)
        self._faults.say(incident.message)
        return incident


def _named(processes: Sequence[Process]) -> str:
    names = [f"{process.owner}, PID {process.pid}" for process in processes[:_PROCESSES_NAMED]]
    if more := len(processes) - len(names):
        names.append(f"and {more} more")
    return "; ".join(names)

"""Turning one GPU's readings into Samples, with an incident for each change in its health."""

import dataclasses
import sys
from collections.abc import Callable, Mapping

from gpumond.daemon.processes import ProcessTracker, process_values
from gpumond.model.faults import Faults
from gpumond.model.samples import Gpu, Incident, Owner, Sample
from gpumond.model.xid import explain_xid
from gpumond.sources.source import GpuReading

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
        self._xids: dict[int, Incident] = {}
        self._recent_xids: set[int] = set()  # already announced in the last interval

    @property
    def holds_xids(self) -> bool:
        return bool(self._xids)

    def note_xid(self, code: int, wall_time: float) -> None:
        """Repeats within an interval, of which there may be thousands, are one incident."""
        if first := self._xids.pop(code, None):  # so that the latest comes last
            self._xids[code] = dataclasses.replace(first, count=first.count + 1)
        else:
            note = self._incident if code in self._recent_xids else self._announce
            incident = note("xid", wall_time, f"reports {explain_xid(code)}")
            self._xids[code] = dataclasses.replace(incident, code=code)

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
        key = (self.gpu.index, "down")
        if self._up:
            incident = self._incident("gpu_up", wall_time, "answers again.")
            self._faults.clear(key, incident.message)
        else:
            cause = next(iter(reading.failing.values()), "it gives no figures")
            incident = self._incident("gpu_down", wall_time, f"is down: {cause}.")
            self._faults.begin(key, incident.message)
        return [incident]

    def _say_failures(self, failing: Mapping[str, str]) -> None:
        index = self.gpu.index
        for name in self._failing.keys() - failing.keys():
            self._faults.clear((index, name), f"GPU {index}: {name} can be read again.")
        for name, cause in failing.items():
            self._faults.begin((index, name), f"GPU {index}: cannot read {name}: {cause}.")
        self._failing = failing

    def _new_errors(self, values: Mapping[str, float], wall_time: float) -> list[Incident]:
        incidents = []
        for tag, (kind, detail) in _ERROR_COUNTS.items():
            before, self._levels[tag] = self._levels[tag], values.get(tag, self._levels[tag])
            if self._levels[tag] > before:
                incidents.append(self._announce(kind, wall_time, detail.format(values[tag])))
        return incidents

    def _incident(self, kind: str, wall_time: float, detail: str) -> Incident:
        return Incident(kind, self.gpu.index, wall_time, f"GPU {self.gpu.index} {detail}")

    def _announce(self, kind: str, wall_time: float, detail: str) -> Incident:
        incident = self._incident(kind, wall_time, detail)
        self._faults.say(incident.message)
        return incident

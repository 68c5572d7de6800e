"""The daemon's log entries as Samples again."""

from collections.abc import Mapping
from typing import Any

from gpumond.logs.entries import Entry, Header, known_fields
from gpumond.model.samples import Gpu, Incident, Owner, Process, Sample

_UNKNOWN_PROCESS = Process(0)


class SampleDecoder:
    """The decoder of one file's entries, in order: a file says only once whose a process is."""

    def __init__(self, header: Header) -> None:
        self._source = header.source or ""
        self._gpu = None
        if header.gpu_index is not None:
            self._gpu = Gpu(header.gpu_index, header.gpu_uuid, header.gpu_name)
        self._known: dict[int, Process] = {}

    def decode(self, entry: Entry) -> Sample | None:
        """None for an entry that is no sample."""
        for fields in entry.records("process"):
            owner = Owner(**known_fields(Owner, fields))
            self._known[fields["pid"]] = Process(**known_fields(Process, fields), owner=owner)
        facts = next(iter(entry.records("sample")), None)
        if facts is None:
            return None
        processes = None
        if "processes" in facts:
            processes = tuple(self._process(*row[:3]) for row in facts["processes"])
        incidents = (Incident(**known_fields(Incident, i)) for i in entry.records("incident"))
        return Sample(
            self._gpu,
            entry.step,
            entry.wall_time,
            facts["span_s"],
            self._source,
            entry.scalars,
            processes=processes,
            exited=self._exited(facts),
            incidents=tuple(incidents),
        )

    def _exited(self, facts: Mapping[str, Any]) -> tuple[Process, ...]:
        exited = tuple([self._process(row[0], None, row[2]) for row in facts.get("exited", ())])
        for process in exited:
            if not any(row[0] == process.pid for row in facts.get("processes", ())):
                self._known.pop(process.pid, None)
        return exited

    def _process(self, pid: int, memory_mib: float | None, utilization: float | None) -> Process:
        known = self._known.get(pid, _UNKNOWN_PROCESS)
        return Process(pid, memory_mib, utilization, known.compute, known.owner, known.slot)

"""The daemon's Samples as log entries, and back."""

import contextlib
import dataclasses
from pathlib import Path
from typing import Any

from gpumond.logs import layout
from gpumond.logs.entries import Entry, Header, Record, Run
from gpumond.logs.reader import last_entry
from gpumond.model.parsing import from_fields
from gpumond.model.samples import Gpu, Incident, Owner, Process, Sample


def run_of(sample: Sample, interval_s: float) -> Run:
    host, gpu = layout.host_name(), sample.gpu
    if gpu is None:
        return Run(layout.HOST_RUN, Header("host", host, interval_s=interval_s))
    header = Header("gpu", host, gpu.index, gpu.uuid, gpu.name, sample.source, interval_s)
    if (instance := gpu.instance) is None:
        return Run(layout.gpu_run(gpu.index), header)
    assert gpu.uuid
    header = dataclasses.replace(
        header,
        card_uuid=instance.card_uuid,
        gpu_instance=instance.gpu_instance,
        compute_instance=instance.compute_instance,
    )
    return Run(layout.instance_run(gpu.index, instance.profile, gpu.uuid), header)


def records_of(sample: Sample) -> list[Record]:
    """What happened in this interval."""
    facts: dict[str, Any] = {"span_s": round(sample.span_s, 4)}
    if sample.processes is not None:
        facts["processes"] = [
            [p.pid, _rounded(p.memory_mib), _rounded(p.utilization)] for p in sample.processes
        ]
    if sample.started:
        facts["started"] = [process.pid for process in sample.started]
    if sample.exited:
        facts["exited"] = [[p.pid, p.last_seen, _rounded(p.utilization)] for p in sample.exited]
    present = {process.pid for process in sample.processes or ()}
    short_lived = [process_record(p) for p in sample.started if p.pid not in present]
    incidents = [Record("incident", _known(dataclasses.asdict(i))) for i in sample.incidents]
    return [Record("sample", facts), *short_lived, *incidents]


def gpu_record(sample: Sample) -> Record:
    """The GPU, and how it is being measured."""
    assert sample.gpu
    gpu = sample.gpu
    info = {"pci_bus_id": gpu.pci_bus_id, "driver": gpu.driver, "mig": gpu.mig}
    how = {"methods": dict(sample.methods), "unavailable": dict(sample.unavailable)}
    return Record("gpu", _known(info) | how)


def process_record(process: Process) -> Record:
    facts: dict[str, Any] = {"pid": process.pid, "compute": process.compute, "slot": process.slot}
    facts["first_seen"] = process.first_seen
    return Record("process", _known(facts | dataclasses.asdict(process.owner)))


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
        for data in entry.records("process"):
            self._known[data["pid"]] = from_fields(Process, data, owner=from_fields(Owner, data))
        facts = next(iter(entry.records("sample")), None)
        if facts is None:
            return None
        processes = tuple(self._process(*row[:3]) for row in facts.get("processes", ()))
        exited = tuple(self._process(row[0], None, row[2]) for row in facts.get("exited", ()))
        for pid in {process.pid for process in exited} - {process.pid for process in processes}:
            self._known.pop(pid, None)
        return Sample(
            self._gpu,
            entry.step,
            entry.wall_time,
            facts["span_s"],
            self._source,
            entry.scalars,
            processes=processes if "processes" in facts else None,
            exited=exited,
            incidents=tuple(from_fields(Incident, data) for data in entry.records("incident")),
        )

    def _process(self, pid: int, memory_mib: float | None, utilization: float | None) -> Process:
        known = self._known.get(pid) or Process(pid)
        return Process(pid, memory_mib, utilization, known.compute, known.owner, known.slot)


def next_step(logdir: Path, wall_time: float, interval_s: float) -> int:
    """The step to resume at after a restart. A lower one would hide the history in TensorBoard."""
    entries: list[Entry | None] = []
    for directory in (*layout.gpu_runs(logdir).values(), logdir / layout.HOST_RUN):
        with contextlib.suppress(OSError):
            entries.append(last_entry(directory))
    last = max(filter(None, entries), key=lambda entry: entry.step, default=None)
    if last is None:
        return 0
    return last.step + max(1, round((wall_time - last.wall_time) / interval_s))


def _rounded(value: float | None) -> float | None:
    return None if value is None else round(value, 1)


def _known(facts: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in facts.items() if value is not None}

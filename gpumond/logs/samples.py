"""The daemon's Samples as log entries."""

import contextlib
import dataclasses
from pathlib import Path
from typing import Any

from gpumond.logs import layout
from gpumond.logs.entries import Entry, Header, Record, Run
from gpumond.logs.reader import last_entry
from gpumond.model.samples import Process, Sample


def run_of(sample: Sample, interval_s: float) -> Run:
    host, gpu = layout.host_name(), sample.gpu
    if gpu is None:
        return Run(layout.HOST_RUN, Header("host", host, interval_s=interval_s))
    header = Header("gpu", host, gpu.index, gpu.uuid, gpu.name, sample.source, interval_s)
    return Run(layout.gpu_run(gpu.index), header)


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

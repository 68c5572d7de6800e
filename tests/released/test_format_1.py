"""Log directories of format version 1, which every later version must open whole.

Both were written on the stand-ins. Never change them, or what is expected of them.

- `format_1`: a daemon through NVML whose last record on GPU 0 is torn, a restart through
  nvidia-smi, and a job of ten steps.
- `format_1_failed`: a daemon that raises an alert, beside a `gpumond run` whose command fails.
  Of its two ranks, the second is late, drops an entry and ends with an error.
"""

from collections import Counter
from pathlib import Path

import pytest

from gpumond.logs import layout, reader
from gpumond.logs.records import job_records
from gpumond.model.points import Allocator, Ending, Launch, OutOfMemory, Pauses, Point
from tests.support.logs import points

LOGDIR = Path(__file__).with_name("format_1")
FAILED = Path(__file__).with_name("format_1_failed")
JOB = "jobs/job/rank0-gpu_0"
RECORDS = {
    "gpu_0": {"sample": 7, "gpu": 2, "process": 1},
    "gpu_1": {"sample": 7, "gpu": 1, "incident": 3},
    "host": {"sample": 3},
    JOB: {"launch": 1, "oom": 1, "point": 1, "ending": 1},
}


def records(run, kind, logdir=LOGDIR):
    return [record for entry in reader.read_run(logdir / run) for record in entry.records(kind)]


@pytest.mark.parametrize("run", RECORDS)
def test_every_scalar_and_record_is_read(run):
    assert reader.find_runs(LOGDIR) == [LOGDIR / name for name in RECORDS]
    skips, ours = [], {}
    entries = list(reader.read_run(LOGDIR / run, lambda _, skipped: skips.append(skipped.reason)))
    for entry in entries:
        for tag, value in entry.scalars.items():
            ours.setdefault(tag, []).append((entry.step, value))
    assert ours == points(LOGDIR / run) != {}
    assert Counter(note.kind for entry in entries for note in entry.notes) == RECORDS[run]
    assert skips == ["cut short or damaged"] * (run == "gpu_0")


def test_the_daemons_records_mean_what_they_meant():
    headers = [reader.read_header(path) for path in layout.event_files(LOGDIR / "gpu_0")]
    assert [(h.format, h.host, h.gpu_index, h.source, h.interval_s) for h in headers] == [
        (1, "node", 0, "nvml", 1.0),
        (1, "node", 0, "smi", 1.0),
    ]
    (process,) = records("gpu_0", "process")
    assert (process["user"], process["program"], process["slot"]) == ("root", "sleep", 0)
    assert records("gpu_0", "sample")[0]["processes"] == [[process["pid"], 900, 40]]
    assert records("gpu_0", "gpu")[0]["methods"]["utilization"] == "GPM"
    incidents = {incident["kind"]: incident for incident in records("gpu_1", "incident")}
    assert (incidents.keys(), incidents["xid"]["code"]) == ({"gpu_down", "gpu_up", "xid"}, 79)


def test_the_clients_records_mean_what_they_meant():
    entries = reader.read_run(LOGDIR / JOB)
    found = {type(value): value for entry in entries for value in job_records.decode(entry)}
    point = found[Point]
    regions = {site.path: stats for site, stats in point.regions.items() if site.step}
    assert (point.steps.first, point.steps.last, point.steps.count) == (0, 9, 10)
    assert point.throughput[""].counts == {"samples": 320}
    assert regions["forward"].calls == 10
    assert [(s.path, s.step) for s, stats in point.regions.items() if stats.raised] == [
        ("forward", None)
    ]
    assert regions["forward/a%2Fb"].gpu_ms.total == pytest.approx(50, rel=0.05)
    assert regions["eval/step"].calls == 3
    assert (found[OutOfMemory].regions, found[OutOfMemory].allocator.peak_mib) == (["forward"], 20)
    assert (found[Launch].program, found[Ending].error) == ("train", None)


def values(run):
    entries = reader.read_run(FAILED / "jobs/train@node" / run)
    return [value for entry in entries for value in job_records.decode(entry)]


def test_readings_and_the_launch_mean_what_they_meant():
    launch, *found, _ = values(JOB)
    point = found[3]
    assert (launch.gpu_memory_mib, launch.cpus, launch.ram_mib) == (81920, 2, 24102)
    assert (point.steps.slowest, point.steps.slowest_ms) == (60, 60.676)
    assert (point.at_step_end, point.read_after_step) == (True, 60)
    assert (point.rss_mib, point.shared_mib) == (22.457, 7)
    assert (point.allocator, point.pauses) == (
        Allocator(300, 300, 300, 0, 0),
        Pauses(1, 14.3, 14.3),
    )


def test_failures_and_alerts_mean_what_they_meant():
    late = "jobs/job/rank1-gpu_1"
    assert [values(run)[-1].error for run in (JOB, late, "command")] == [
        None,
        "ValueError",
        "status 3",
    ]
    assert records(f"jobs/train@node/{late}", "dropped", FAILED) == [{"entries": 1}]
    incidents = records("gpu_1", "incident", FAILED)
    assert [(each["kind"], each.get("alert"), each["code"]) for each in incidents] == [
        ("xid", None, 31),
        ("alert_firing", "xid", 31),
        ("alert_resolved", "xid", 31),
    ]

"""Log directories that 0.2.0 wrote, in format 1. Never change them, or what is expected of them.

- `format_1_hung`: two gloo ranks of which one stops, beside a daemon on an H100.
- `format_1_crashed`: the same ranks. The stop ends, and then that rank raises an error.
- `format_1_mig`: a daemon on the stand-in driver, with two MIG instances of which one is removed.
- `format_1_slow`: `run --capture` on an H200, of a compiled model with `json.dumps` in each step.

test_reports.py has what their records mean.
"""

from collections import Counter
from pathlib import Path

import pytest

from gpumond.logs import reader
from gpumond.logs.records import job_records
from tests.support.logs import points

HERE = Path(__file__).parent
RECORDS = {
    "format_1_hung": {
        "gpu": 1, "sample": 28, "process": 16, "job_incident": 1, "ending": 1, "launch": 2,
        "heartbeat": 54, "point": 12, "stacks": 2,
    },
    "format_1_crashed": {
        "ending": 3, "launch": 2, "heartbeat": 35, "point": 22, "stacks": 2, "hang_ended": 2,
        "failure": 2, "exits": 1,
    },
    "format_1_mig": {
        "gpu": 3, "process": 2, "sample": 32, "incident": 1,
    },
    "format_1_slow": {
        "gpu": 1, "process": 1, "sample": 73, "ending": 2, "launch": 1, "heartbeat": 6,
        "point": 23, "capture": 2,
    },
}  # fmt: skip


@pytest.mark.parametrize("name", RECORDS)
def test_every_scalar_and_record_is_read(name):
    records, skips = Counter(), []
    for directory in reader.find_runs(HERE / name):
        ours = {}
        for entry in reader.read_run(directory, lambda _, skipped: skips.append(skipped)):
            records.update(note.kind for note in entry.notes)
            for tag, value in entry.scalars.items():
                ours.setdefault(tag, []).append((entry.step, value))
            if directory.name.startswith("rank"):
                assert len(list(job_records.decode(entry))) == len(entry.notes)
        theirs = points(directory)
        assert ours == {tag: theirs[tag] for tag in theirs if not tag.startswith("0_overview/")}
    assert (records, skips) == (RECORDS[name], [])


def test_an_alert_on_a_job_and_a_removed_instance_mean_what_they_meant():
    def records(pattern, kind):
        (directory,) = HERE.glob(pattern)
        return [each for entry in reader.read_run(directory) for each in entry.records(kind)]

    (alert,) = records("format_1_hung/host", "job_incident")
    assert (alert["kind"], alert["alert"]) == ("alert_firing", "job_hung")
    assert alert["job"] == "20261229-225714-ranks-757"
    (removal,) = records("format_1_mig/gpu_0_mig_1g.10gb_*", "incident")
    assert removal["kind"] == "mig_removed"

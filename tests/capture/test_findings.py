"""A capture's times, set against the steps of its job."""

import json
from dataclasses import replace

import pytest

from gpumond.logs.entries import Entry, Record
from gpumond.logs.records import job_records
from gpumond.model.captures import CaptureNote
from tests.capture.support import report_on
from tests.report.capture.support import recorded
from tests.report.simulation import running


def report_with(logdir, summary, gpu_ms):
    with running(logdir) as rank:
        for _ in rank.timer.steps(rank.loader(100)):
            rank.work(gpu_ms / 10, gpu_ms)
        note = CaptureNote(trace="capture-11-ab.json.gz", first_step=11, summary=summary)
        session = rank.timer.session
        session.points.writer.note(session.recorder.streams.first_device, note)
    return report_on(logdir)


@pytest.mark.parametrize("stretch", [1, 1.5])
def test_a_saving_is_of_the_step_without_the_profiler(logdir, stretch):
    bare = recorded("gpt-fp32-graph")
    (capture,) = bare.captures
    report = report_with(logdir, capture, capture.per_step(capture.busy_ms) / stretch)
    assert report.findings[0].cause == "fp32"
    assert report.findings[0].cost.share == pytest.approx(bare.findings[0].cost.share, rel=0.05)


@pytest.mark.parametrize(("longest_share", "is_found"), [(0.5, True), (0.95, False)])
def test_on_the_cpu_one_call_that_was_held_up_is_no_finding(logdir, longest_share, is_found):
    (capture,) = recorded("ranker-operator-eager").captures
    top = replace(capture.operators[0], longest_ms=longest_share * capture.operators[0].self_ms)
    capture = replace(capture, device="cpu", operators=(top,))
    report = report_with(logdir, capture, capture.step_ms)
    assert ("slow_kernels" in [finding.kind for finding in report.findings]) is is_found


@pytest.mark.parametrize("case", ["gpt-unaligned-eager", "resnet-mended-graph", "stalled"])
def test_a_summary_comes_back_from_its_record_and_a_wrong_type_does_not(case):
    note = CaptureNote(summary=recorded(case).captures[0])
    fields = json.loads(json.dumps(job_records.encode(note, 0).data))
    assert list(job_records.decode(Entry(0, 0, notes=[Record("capture", fields)]))) == [note]
    fields["summary"]["busy_ms"] = "long"
    with pytest.raises(ValueError, match="malformed"):
        list(job_records.decode(Entry(0, 0, notes=[Record("capture", fields)])))


def test_a_healthy_verdict_no_longer_asks_for_a_capture(logdir):
    (capture,) = recorded("gpt-mended-eager").captures
    verdict = report_with(logdir, capture, capture.per_step(capture.busy_ms)).verdict
    assert verdict.startswith("Healthy")
    assert f"The most time goes to {capture.operators[0].name}" in verdict

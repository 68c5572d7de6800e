"""Slowdowns, and the time that lies outside the steps."""

import pytest

from gpumond.client.record.marks import Sample
from gpumond.logs.commands import log_command
from gpumond.model.locations import Location
from gpumond.model.points import Ending
from gpumond.model.probes import Stack
from tests.report.simulation import EPOCH, log_gpu, running, watch


def train(logdir, extra_ms, steps=400, change=lambda second: {}, **options):
    with running(logdir, **options) as rank:
        for number in rank.timer.steps(rank.loader(steps)):
            rank.sampled_step()
            with rank.at(20, call="item"):
                rank.item()
            with rank.timer("log"), rank.at(30, 25):
                rank.wait(extra_ms(number))
    watch(logdir, rank, change)


@pytest.mark.parametrize("first", [60, 200, 311])
def test_a_lasting_change_has_its_first_step_its_region_and_its_line(logdir, report, first):
    train(logdir, lambda number: 30 * (number >= first))
    (finding,) = report().findings
    assert (finding.kind, finding.region, finding.location.line) == ("slowdown", "log", 30)
    assert finding.figures["from_step"] == pytest.approx(first, abs=2)
    assert finding.figures["before_ms"] == pytest.approx(55, rel=0.03)
    assert finding.figures["after_ms"] == pytest.approx(85, rel=0.03)
    assert "It is called from train.py:25." in finding.evidence
    assert "utilization went from" in finding.evidence[-1]


def test_a_drift_goes_from_the_runs_start_to_its_end(logdir, report):
    train(logdir, lambda number: number / 8)
    (finding,) = report().findings
    assert "steadily" in finding.title
    assert finding.figures["from_step"] < 80
    assert finding.figures["after_ms"] == pytest.approx(102, rel=0.05)


def test_a_drift_of_a_third_is_found(logdir, report):
    train(logdir, lambda number: number / 20)
    assert [finding.kind for finding in report().findings] == ["slowdown"]


def test_a_run_of_slow_steps_is_not_one_in_so_many(logdir, report):
    train(logdir, lambda number: 200 * (150 <= number < 215))
    (finding,) = report().findings
    assert finding.kind == "slowdown"
    assert finding.figures["from_step"] == pytest.approx(150, abs=2)
    assert finding.figures["until_step"] == pytest.approx(215, abs=16)
    assert "one in" not in " ".join(finding.evidence)


def test_a_card_that_slows_down_is_no_lines_fault(logdir, report):
    with running(logdir) as rank:
        for number in rank.timer.steps(rank.loader(400)):
            rank.sampled_step(54 if number < 200 else 80)
    watch(logdir, rank, lambda second: {"clocks/sm_mhz": 1980 if second < 14 else 1340})
    (finding,) = report().findings
    assert (finding.kind, finding.location) == ("slowdown", None)
    assert "clock went from 1980 to 1340 MHz" in finding.evidence[-1]


def test_steps_that_do_more_or_get_faster_are_no_slowdown(tmp_path, report):
    for name, size in {"more": lambda n: 1 + (n > 200), "faster": lambda n: 2 - (n > 200)}.items():
        with running(tmp_path / name) as rank:
            for number in rank.timer.steps(rank.loader(400)):
                rank.cnn_step(
                    54 * size(number), samples=256 * size(number) if name == "more" else 1
                )
        assert report(tmp_path / name).findings == []


@pytest.mark.parametrize("label", ["eval", "checkpoint", None])
@pytest.mark.parametrize(("pause_s", "is_found"), [(0.5, False), (3, True)])
def test_a_quarter_of_the_run_outside_steps_is_a_finding(logdir, report, label, pause_s, is_found):
    with running(logdir) as rank:
        for _ in range(4):
            for _ in rank.timer.steps(rank.loader(60)):
                rank.sampled_step()
            with rank.timer.phase(label) if label else rank.timer(), rank.at(40):
                rank.wait(pause_s * 1e3)
    found = [(f.kind, f.region, f.location.line) for f in report().findings]
    assert found == [("outside_steps", label, 40)] * is_found


@pytest.mark.parametrize(("minutes", "causes"), [(2, []), (12, ["start_up"])])
def test_a_start_up_of_many_minutes_is_a_finding(logdir, report, minutes, causes):
    with running(logdir) as rank:
        rank.wait(minutes * 60e3)
        for _ in rank.timer.steps(rank.loader(100)):
            rank.cnn_step()
    assert [finding.cause for finding in report().findings] == causes


@pytest.mark.parametrize(("sampled_s", "line"), [(600, 7), (20, None)])
def test_a_start_up_is_placed_at_a_line_that_takes_much_of_it(logdir, report, sampled_s, line):
    tokenizing = Stack("start", "", "other", None, (Location("data.py", 7, "tokenize"),))
    with running(logdir) as rank:
        rank.wait(720e3)
        for _ in rank.timer.steps(rank.loader(1)):
            rank.tell(Sample(0.0, sampled_s * 1e3, tokenizing, may_be_in_step=False))
            rank.cnn_step()
    (finding,) = report().findings
    assert (finding.cause, finding.location and finding.location.line) == ("start_up", line)


@pytest.mark.parametrize(("busy", "shares"), [(10, [0.9]), (80, [])])
def test_a_command_without_steps_is_told_that_its_gpu_stood_idle(logdir, report, busy, shares):
    directory = logdir / "jobs/render"
    directory.mkdir(parents=True)
    log_command(directory, None, print)
    log_command(directory, Ending(), print)
    for gpu, percent in enumerate([0, busy]):
        values = {"utilization": percent, "memory_used": 500}
        log_gpu(directory, 20, lambda _: values, gpu=gpu, began=EPOCH)  # noqa: B023
    found = report().findings
    assert [(f.kind, f.gpu) for f in found] == [("gpu_idle", "GPU 1")] * len(shares)
    assert [finding.cost.share for finding in found] == pytest.approx(shares)
    assert report(by="gpu").findings == []

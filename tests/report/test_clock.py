"""A wall clock that jumps loses no step."""

import csv
import io
import time

import pytest

from tests.report.simulation import running, watch
from tests.report.test_commands import gpumond

STEPS = 300


def train(logdir, jumps, *, second_gpu=False, reset_at=None, killed=False, **options):
    """`jumps` has the seconds by which the clock moves at some steps."""
    with running(logdir, **options) as rank:
        if second_gpu:
            rank.cuda.touch(1)
        for part in (range(reset_at), range(reset_at, STEPS)) if reset_at else [range(STEPS)]:
            for number in rank.timer.steps(part):
                rank.jump_s += jumps.get(number, 0)
                rank.cnn_step()
                if second_gpu:
                    with rank.timer("head", device=1):
                        pass
            if part.stop == reset_at:
                rank.item()
                rank.timer.reset()
        if killed:
            rank.fall_silent()
    return rank


def exported(logdir, *flags):
    rows = csv.DictReader(io.StringIO(gpumond("export", logdir, "--csv", "-", *flags)))
    return [(row["directory"], row["step"], row["tag"]) for row in rows if row["job"]]


@pytest.mark.parametrize("shape", [{}, {"second_gpu": True}, {"reset_at": 100}], ids=str)
@pytest.mark.parametrize(
    "jumps",
    [{150: -5}, {150: -30}, {0: -3600}, {100: -1e7}, {299: -60}, {80: -600, 200: -600}],
    ids=str,
)
def test_a_clock_that_is_set_back_changes_no_figure(tmp_path, report, jumps, shape):
    train(tmp_path / "steady", {}, **shape)
    train(tmp_path / "jumpy", jumps, **shape)
    expected, found = report(tmp_path / "steady"), report(tmp_path / "jumpy")
    assert (found.job.ranks[0].steps, found.job.state, found.other_jobs) == (STEPS, "finished", [])
    assert found.job.steps.mean_ms == pytest.approx(expected.job.steps.mean_ms)
    assert [r.count for r in found.job.regions] == [r.count for r in expected.job.regions]
    assert found.job.wall.training_s == pytest.approx(expected.job.wall.training_s, rel=0.03)
    lost_s = 3 * (0 in jumps)  # nothing tells how long it took to start
    assert found.job.wall.total_s == pytest.approx(expected.job.wall.total_s - lost_s, abs=0.8)
    assert found.findings == []
    assert any("clock was set back" in note for note in found.not_measured)
    assert exported(tmp_path / "jumpy", "--run", "job") == exported(tmp_path / "steady")


@pytest.mark.parametrize("jumps", [{150: 3600}, {80: 3600, 200: -3600}, {80: -3600, 200: 3600}])
def test_a_clock_that_jumps_ahead_loses_no_step(tmp_path, report, jumps):
    train(tmp_path / "steady", {})
    train(tmp_path / "jumpy", jumps)
    assert report(tmp_path / "jumpy").job.ranks[0].steps == STEPS
    assert exported(tmp_path / "jumpy", "--run", "job") == exported(tmp_path / "steady")


def test_ranks_stay_one_job_and_keep_their_gpus(logdir, report):
    for number in range(2):
        watch(logdir, train(logdir, {150: -600}, rank=number))
    found = report()
    assert [(rank.steps, rank.gpus) for rank in found.job.ranks] == [
        (STEPS, ["GPU 0"]),
        (STEPS, ["GPU 1"]),
    ]
    assert all(gpu.watched_s > 8 for gpu in found.gpus)


@pytest.mark.parametrize(("ago_s", "state"), [(20, "running"), (600, "cut off")])
def test_silence_counts_from_the_last_entry(logdir, report, ago_s, state):
    train(logdir, {150: -3600}, reset_at=100, killed=True, began=time.time() + 3600 - ago_s)
    assert report().job.state == state


def test_steps_that_follow_many_points_without_any_keep_their_second_gpu(logdir, report):
    with running(logdir) as rank:
        rank.cuda.touch(1)
        for _ in range(80):
            with rank.timer("load"), rank.timer("copy", device=1):
                rank.wait(1500)
        for _ in rank.timer.steps(range(60)):
            rank.cnn_step()
            with rank.timer("head", device=1):
                pass
    counts = {region.path: region.count for region in report().job.regions}
    assert counts["head"] == counts["step"] > 50

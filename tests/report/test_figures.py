import time

import pytest

from gpumond.model.errors import GpumondError
from gpumond.report.period import Period, parse_period
from tests.report.simulation import EPOCH, STARTUP_S, running, watch


def quick_job(logdir, steps=50, **options):
    with running(logdir, **options) as rank:
        for _ in rank.timer.steps(rank.loader(steps)):
            rank.cnn_step()
    return rank


@pytest.mark.parametrize("on_gpu", [True, False])
def test_wall_time_is_split_and_adds_up(logdir, report, on_gpu):
    with running(logdir, on_gpu=on_gpu) as rank:
        timer = rank.timer
        with timer("load"):
            rank.wait(2000)
        with timer.phase("check"):
            rank.wait(500)
        for _ in range(2):
            with timer("epoch"):
                for number in timer.steps(range(100)):
                    rank.work(100 + 4000 * (timer.session.recorder.step == 0))
                    if number == 50:
                        with timer.phase("eval"), timer.phase("inner"):
                            rank.wait(6000)
            with timer("save"):
                rank.wait(750)
            rank.wait(1250)
    wall = report().job.wall
    assert wall.startup_s == pytest.approx(STARTUP_S + 2, abs=0.01)
    assert wall.training_s == pytest.approx(24, rel=0.01)
    assert wall.warm_up_s == pytest.approx(4.1, rel=0.05)
    assert wall.phases_s == pytest.approx({"check": 0.5, "epoch/eval": 12})
    assert (wall.other_regions_s, wall.untimed_s) == pytest.approx((1.5, 2.5), abs=0.01)
    assert wall.total_s == pytest.approx(rank.now, abs=0.01)


def test_the_tree_is_per_step_and_leaves_the_warm_up_out(logdir, report):
    with running(logdir) as rank:
        for number in rank.timer.steps(rank.loader(400), accumulate=4):
            with rank.timer("forward"), rank.timer("attention"):
                rank.work(1, 10 + 5000 * (number == 0))
            with rank.timer("backward"):
                rank.work(1, 15)
            rank.timer.count(tokens=1000)
    watch(logdir, rank)
    job = report().job
    rows = [(r.path, r.depth, round(r.ms_per_step), round(r.share, 2)) for r in job.regions]
    assert rows == [
        ("step", 0, 100, 1),
        ("data", 1, 0, 0),
        ("forward", 1, 40, 0.4),
        ("forward/attention", 2, 40, 0.4),
        ("backward", 1, 60, 0.6),
    ]
    assert job.regions[2].gpu_ms.p50 == pytest.approx(10, rel=0.02)
    assert job.steps.count + job.steps.warm_up_count == 100
    tokens = job.throughput["tokens"]
    assert (tokens.total, tokens.per_second) == (400_000, pytest.approx(40_000, rel=0.01))
    assert tokens.joules_each == pytest.approx(550 / 40_000, rel=0.01)


def test_a_run_without_steps_has_its_regions(logdir, report):
    with running(logdir) as rank:
        for _ in range(100):
            with rank.timer("request"):
                rank.work(20, 5)
    found = report()
    assert (found.findings, found.job.steps) == ([], None)
    assert [(region.path, region.count) for region in found.job.regions] == [("request", 100)]
    assert any(note.startswith("Steps") for note in found.not_measured)


def test_a_long_run_keeps_its_percentiles_past_the_thinning_of_its_log(logdir, report):
    with running(logdir, on_gpu=False) as rank:
        for number in rank.timer.steps(range(500)):
            rank.wait(9000 if number >= 490 else 2500)
    steps = report().job.steps
    assert (steps.p50_ms, steps.p99_ms) == pytest.approx((2500, 9000), rel=0.02)


def test_it_takes_the_latest_job_and_lists_the_rest(logdir, report):
    for number, name in enumerate(["baseline", "tuned", "baseline", "tuned-more"]):
        quick_job(logdir, 30 + number, job=name, began=EPOCH + 100 * number)

    def chosen(**asked):
        job = report(**asked).job
        return job.name, job.ranks[0].steps

    assert chosen() == ("tuned-more", 33)
    assert [job.name for job in report().other_jobs] == ["baseline#2", "tuned", "baseline#1"]
    assert chosen(run="baseline") == ("baseline#2", 32)
    assert chosen(run="baseline#1") == ("baseline#1", 30)
    assert chosen(run="tuned") == chosen(period=Period(until=EPOCH + 150)) == ("tuned", 31)
    assert chosen(run="more") == ("tuned-more", 33)
    with pytest.raises(GpumondError, match="2 jobs match"):
        chosen(run="base")
    with pytest.raises(GpumondError, match=r"No job matches.*There are: tuned-more, "):
        chosen(run="other")
    with pytest.raises(GpumondError, match="nothing of that time"):
        chosen(period=Period(since=EPOCH + 1000))


def test_a_period_takes_a_part_of_a_job(logdir, report):
    with running(logdir) as rank:
        for _ in rank.timer.steps(rank.loader(800, lambda number: 80 * (number >= 400))):
            rank.cnn_step()
    early, late = (report(period=Period(EPOCH + a, EPOCH + b)) for a, b in ((0, 22), (30, 60)))
    assert (early.findings, late.findings[0].kind) == ([], "input_bound")
    wall = late.job.wall
    assert (wall.total_s, wall.startup_s, wall.warm_up_s) == (30, 0, 0)


def test_a_job_that_is_still_writing_is_running(logdir, report):
    with running(logdir, began=time.time() - 9) as rank:
        for _ in rank.timer.steps(rank.loader(100)):
            rank.cnn_step()
        rank.item()
        assert rank.timer.flush()
        assert report().job.state == "running"
        assert report(is_over=True).job.state == "cut off"
    assert report().job.state == "finished"


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("2h", lambda: time.time() - 7200),
        (" 1.5 d ago", lambda: time.time() - 129_600),
        ("2026-03-01T12:00:00Z", lambda: 1772366400),
        ("2026-03-01 14:00+02:00", lambda: 1772366400),
        ("2026-03-01", lambda: time.mktime((2026, 3, 1, 0, 0, 0, 0, 0, -1))),
        ("1772366400", lambda: 1772366400),
    ],
)
def test_times_as_people_type_them(typed, expected):
    assert parse_period(typed, None).since == pytest.approx(expected(), abs=60)


@pytest.mark.parametrize("times", [("soon", None), ("", None), ("5x", None), ("1h", "2h")])
def test_what_is_no_period_is_refused(times):
    with pytest.raises(GpumondError, match="--since"):
        parse_period(*times)


def test_a_region_on_a_second_gpu_is_counted_in_every_step(logdir, report):
    with running(logdir) as rank:
        rank.cuda.touch(1)
        for _ in rank.timer.steps(rank.loader(100)):
            rank.cnn_step()
            with rank.timer("head", device=1):
                pass
    regions = {region.path: region for region in report().job.regions}
    assert regions["head"].count == regions["step"].count


def test_a_run_that_was_reset_says_that_its_parts_are_summed(logdir, report):
    with running(logdir) as rank:
        for _ in range(2):
            for _ in rank.timer.steps(rank.loader(50)):
                rank.cnn_step()
            rank.item()
            rank.timer.reset()
    assert report().job.ranks[0].steps == 100
    assert any("reset()" in note for note in report().not_measured)

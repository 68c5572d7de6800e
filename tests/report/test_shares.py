"""Figures add up: no share passes 100%, and the warm-up leaves most of a run."""

import contextlib
import contextvars
import random

import pytest

from tests.report.simulation import running, watch


def assert_adds_up(report):
    wall = report.job.wall
    parts = [wall.startup_s, wall.training_s, wall.other_regions_s, wall.untimed_s]
    parts += wall.phases_s.values()
    assert min(parts) >= 0
    assert sum(parts) == pytest.approx(wall.total_s)
    assert wall.warm_up_s <= wall.training_s
    assert all(0 <= region.share <= 1 for region in report.job.regions)
    assert all(0 <= (finding.cost.share or 0) <= 1 for finding in report.findings)


def says_overlap(report):
    return any("threads or tasks overlap" in note for note in report.not_measured)


def at_once(rank, count, open_region, ms):
    """As tasks do: each has a copy of the context, and all are in their region at one time."""
    tasks = [(contextvars.copy_context(), contextlib.ExitStack()) for _ in range(count)]
    for context, regions in tasks:
        context.run(lambda: regions.enter_context(open_region()))  # noqa: B023
    rank.wait(ms)
    for context, regions in tasks:
        context.run(regions.close)


def test_tasks_that_overlap_in_a_step_are_said_to(logdir, report):
    with running(logdir, on_gpu=False) as rank:
        for _ in rank.timer.steps(range(100)):
            at_once(rank, 4, lambda: rank.timer("load_data"), 80)
            rank.cnn_step()
    found = report()
    assert_adds_up(found)
    assert says_overlap(found)
    (waits,) = [region for region in found.job.regions if region.path == "load_data"]
    assert (waits.share, waits.ms_per_step) == (1, pytest.approx(320))


@pytest.mark.parametrize("kind", ["region", "phase", "inner region"])
def test_tasks_that_overlap_outside_steps_are_said_to(logdir, report, kind):
    with running(logdir, on_gpu=False) as rank:
        opener = rank.timer.phase if kind == "phase" else rank.timer
        for _ in rank.timer.steps(range(50)):
            rank.cnn_step()
        with rank.timer("all") if kind == "inner region" else contextlib.nullcontext():
            at_once(rank, 8, lambda: opener("upload"), 200 if kind == "inner region" else 5000)
    assert_adds_up(report())
    assert says_overlap(report())


@pytest.mark.parametrize("seed", range(30))
def test_loops_of_any_shape_add_up(logdir, report, seed):
    chance = random.Random(seed)
    on_gpu, budget = chance.random() < 0.5, chance.choice([None, None, 1e-4])
    every, pause_ms = chance.choice([7, 25, 10**9]), chance.choice([60, 500, 4000])
    around, loops = chance.choice([None, "epoch"]), chance.choice(["a", "a", "ab"])
    steps = 0
    with running(logdir, on_gpu=on_gpu, budget=budget) as rank:
        timer = rank.timer
        for _ in range(chance.randint(1, 4)):
            for loop in loops:
                with timer(around + loop) if around else contextlib.nullcontext():
                    for _ in timer.steps(
                        rank.loader(chance.randint(3, 90), chance.choice([0, 70]))
                    ):
                        rank.cnn_step(chance.choice([5, 54]))
                        steps += 1
                        if steps % every == 0:
                            with chance.choice([timer, timer.phase])("save"):
                                rank.wait(pause_ms)
            rank.collect_garbage(chance.choice([1, 900]))
            with chance.choice([timer, timer.phase])("eval"):
                rank.cnn_step(chance.choice([5, 900]))
    if on_gpu:
        watch(logdir, rank)
    found = report()
    assert_adds_up(found)
    assert not says_overlap(found)
    assert found.job.ranks[0].steps == steps
    assert found.job.steps.warm_up_count <= steps / 2


def test_collections_between_epochs_are_no_stall(logdir, report):
    with running(logdir, on_gpu=False) as rank:
        for _ in range(6):
            for _ in rank.timer.steps(range(20)):
                rank.work(3)
            rank.collect_garbage(300)
    assert [finding.kind for finding in report().findings] == ["outside_steps"]


def test_counts_between_steps_take_their_own_time(logdir, report):
    with running(logdir, on_gpu=False) as rank:
        for _ in range(4):
            for _ in rank.timer.steps(range(100)):
                rank.cnn_step(samples=10)
            for _ in range(100):
                rank.cnn_step(samples=10)
    assert report().job.throughput["samples"].per_second == pytest.approx(400, rel=0.02)


@pytest.mark.parametrize("steps", [50, 75, 100, 200])
@pytest.mark.parametrize("every", [10, 25])
def test_the_warm_up_of_a_short_run_leaves_its_pauses(logdir, report, steps, every):
    with running(logdir, on_gpu=False) as rank:
        for number in rank.timer.steps(range(steps)):
            with rank.timer("forward"):
                rank.wait(20)
            if number % every == every - 1:
                with rank.timer("update_dashboard"):
                    rank.wait(600)
    found = report()
    assert found.job.steps.warm_up_count <= 16
    assert [(f.kind, f.region) for f in found.findings] == [("stall", "update_dashboard")]
    assert found.findings[0].figures["pauses"] >= steps // every - (every < 16)


def test_a_host_that_is_far_ahead_in_a_short_run_does_not_set_the_pace(logdir, report):
    with running(logdir, budget=0.0001) as rank:
        for _ in rank.timer.steps(range(100)):
            with rank.timer("forward"):
                rank.wait(1)
                rank.cuda.launch(30)
    assert report().job.steps.mean_ms == pytest.approx(30, rel=0.05)


def test_the_parts_of_steps_that_timing_slows_add_up_to_the_step(logdir, report):
    with running(logdir, on_gpu=False, budget=0.01) as rank:
        for _ in rank.timer.steps(range(3000)):
            is_timed = rank.timer.session.stepper.training_step.weight > 0
            for label in ("forward", "backward"):
                with rank.timer(label):
                    rank.wait(0.7 if is_timed else 0.5)
    shares = {region.path: region.share for region in report().job.regions}
    assert shares == pytest.approx({"step": 1, "data": 0, "forward": 0.5, "backward": 0.5})


def test_a_phase_within_the_first_step_is_no_part_of_the_start_up(logdir, report):
    with running(logdir) as rank:
        with rank.timer.phase("eval"):
            rank.wait(500)
        for step in rank.timer.steps(range(50)):
            with rank.timer.phase("compile") if step == 0 else contextlib.nullcontext():
                rank.wait(2000 * (step == 0))
            rank.cnn_step()
    wall = report().job.wall
    assert (wall.startup_s, wall.untimed_s) == pytest.approx((3, 0), abs=0.1)

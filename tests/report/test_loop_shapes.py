"""Seeded random loops, whose true figures are known: the client and the report must give them."""

import contextlib
import itertools
import random
from collections import Counter

import pytest

from tests.client.support import logged, only_run
from tests.report.simulation import running
from tests.report.test_shares import assert_adds_up


class Program:
    """Trains in a shape that the seed chooses, and notes what it really did."""

    def __init__(self, rank, seed):
        self.rank, self.timer, self.random = rank, rank.timer, random.Random(seed)
        self.steps = self.samples = 0
        self.ms = Counter()
        options = "around", "nested", "phase_in_step", "validation", "gc_between", "leaves_early"
        self.has = {name: self.random.random() < 0.4 for name in options}

    def work(self, label, ms):
        began = self.rank.now
        with self.timer(label):
            self.rank.work(ms, ms / 2)
        self.ms[label] += (self.rank.now - began) * 1e3

    def batch(self):
        self.work("forward", 20)
        self.timer.count(samples=8)
        self.samples += 8

    def step(self):
        self.steps += 1
        self.batch()
        if self.has["nested"]:
            with self.timer("update"):
                for _ in self.timer.steps(range(3)):
                    self.work("actor", 4)
        if self.has["phase_in_step"] and self.steps % 25 == 0:
            with self.timer.phase("save"):
                self.rank.collect_garbage(300)

    def epoch(self, length, style):
        if style == "step":
            for _ in range(length):
                self.timer.step()
                self.step()
            return
        accumulate = 2 if style == "accumulate" else 1
        batches = self.timer.steps(range(length * accumulate), accumulate=accumulate)
        for number in itertools.islice(batches, length - 5 if self.has["leaves_early"] else None):
            self.batch() if number % accumulate else self.step()

    def run(self):
        style = self.random.choice(["steps", "accumulate", "step"])
        label = self.random.choice(["epoch", "epoch {}"])
        for number in range(self.random.randint(2, 5)):
            around = self.has["around"] or style == "step"
            with self.timer(label.format(number)) if around else contextlib.nullcontext():
                self.epoch(self.random.randint(20, 90), style)
            for _ in range(30 * self.has["validation"]):
                self.batch()
            if self.has["gc_between"]:
                self.rank.collect_garbage(self.random.choice([60, 400]))
            if self.has["phase_in_step"]:
                with self.timer.phase("eval"):
                    for _ in self.timer.steps(range(5)):
                        self.work("predict", 10)


def total_ms(summary, label):
    return sum(r.host_ms.total for path, r in summary.items() if path.split("/")[-1] == label)


@pytest.mark.parametrize("seed", range(40))
def test_random_loops_give_their_true_figures(logdir, report, seed):
    with running(logdir, on_gpu=seed % 2) as rank:
        program = Program(rank, seed)
        program.run()
    summary, found = rank.timer.summary(), report()
    assert_adds_up(found)
    job, step_ms = found.job, 20 + 12 * program.has["nested"]

    own_steps = [r for path, r in summary.items() if path.endswith("step") and "eval" not in path]
    assert sum(region.count for region in own_steps) == program.steps
    assert job.steps.count + job.steps.warm_up_count == program.steps
    assert job.steps.warm_up_count <= program.steps / 2
    for label, ms in program.ms.items():
        assert total_ms(summary, label) == pytest.approx(ms)

    training_ms = sum(region.host_ms.total for region in own_steps)
    assert job.steps.mean_ms == pytest.approx(training_ms / program.steps, rel=0.04)
    assert job.wall.training_s == pytest.approx(training_ms / 1e3, rel=0.02)
    assert job.steps.mean_ms >= 0.95 * step_ms

    # No more can have been done in a second than the work allows, and little less.
    rate = program.samples / (program.ms["forward"] + program.ms["actor"]) * 1e3
    assert summary.counts["samples"] == job.throughput["samples"].total == program.samples
    assert summary.per_second["samples"] == pytest.approx(rate, rel=0.01)
    assert job.throughput["samples"].per_second == pytest.approx(rate, rel=0.06)

    assert not [each for each in found.findings if each.kind == "stall"]
    assert sum(point.pauses.in_steps_ms for point in logged(only_run(logdir)) if point.pauses) == 0


def test_a_cycle_of_steps_times_its_first_round_and_claims_no_more(logdir, report):
    with running(logdir) as rank:
        for _ in itertools.islice(itertools.cycle(rank.timer.steps(range(50))), 400):
            rank.cnn_step(gpu_ms=10)
    found = report()
    assert_adds_up(found)
    assert found.job.steps.count + found.job.steps.warm_up_count == 50
    assert found.job.steps.mean_ms == pytest.approx(25, rel=0.03)
    assert found.job.throughput["samples"].per_second == pytest.approx(256 / 0.025, rel=0.03)
    assert found.job.wall.other_regions_s == pytest.approx(350 * 0.025, rel=0.03)


def test_a_collection_is_logged_with_the_steps_that_it_fell_in(logdir):
    with running(logdir) as rank:
        for step in rank.timer.steps(range(300)):
            rank.wait(20)
            if step == 120:
                rank.collect_garbage(200)
        rank.collect_garbage(500)
        rank.timer.step()
    (point,) = [
        point for point in logged(only_run(logdir)) if point.pauses and point.pauses.in_steps_ms
    ]
    assert point.steps.first <= 120 <= point.steps.last
    assert point.pauses.in_steps_ms == point.pauses.in_steps_max_ms == pytest.approx(200)


@pytest.mark.parametrize("on_gpu", [False, True])
@pytest.mark.parametrize(("every", "length"), [(20, 100), (32, 128), (128, 128)])
@pytest.mark.parametrize("place", ["before", "first", "last", "after"])
def test_a_count_for_many_steps_gives_the_true_rate(logdir, report, place, every, length, on_gpu):
    def count_if(is_due):
        if is_due:
            rank.timer.count(samples=8 * every)

    with running(logdir, on_gpu=on_gpu) as rank:
        for _ in range(length // every):
            count_if(place == "before")
            for number in rank.timer.steps(range(every)):
                count_if((place, number) in [("first", 0), ("last", every - 1)])
                rank.wait(40)
            count_if(place == "after")
    rate = report().job.throughput["samples"]
    assert rate.total == 8 * length
    assert rate.per_second == pytest.approx(200, rel=0.005)


def test_the_rate_of_two_loops_is_over_the_time_of_both(logdir, report):
    with running(logdir, on_gpu=False) as rank:
        for _, (label, length, ms) in itertools.product(range(9), [("a", 30, 20), ("b", 20, 5)]):
            with rank.timer(label):
                for _ in rank.timer.steps(range(length)):
                    rank.wait(ms)
                    rank.timer.count(samples=7)
    job = report().job
    assert job.throughput["samples"].per_second == pytest.approx(500, rel=0.02)
    assert job.steps.mean_ms == pytest.approx(20, rel=0.01)
    assert job.steps.warm_up_count == 1
    assert job.wall.training_s == pytest.approx(6.3, rel=0.01)

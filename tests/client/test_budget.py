"""Under a budget most steps are only counted."""

import collections
import io

import pytest

from gpumond.client import Timer
from gpumond.client.record.budget import timed_step
from tests.client.support import logged, only_run, repeat, totals
from tests.report.simulation import running
from tests.support.logs import values


def steps_of(timer, path):
    return [each.step for each in timer.history() if each.path == path]


def train(rank, steps, ms=lambda step: 1, **options):
    for step in rank.timer.steps(range(steps), **options):
        with rank.timer("forward"):
            rank.work(ms(step), 0.9 * ms(step))
        rank.timer.count(samples=2)
    rank.item()


def test_a_budget_keeps_counts_exact_and_totals_unbiased(logdir):
    """The first steps are slow and all timed, and every 16th is slow: neither may skew it."""

    def ms(step):
        return 5 if step < 16 else 2 if step % 16 == 0 else 1

    with running(logdir, budget=0.01) as rank:
        train(rank, 4050, ms)
        summary = rank.timer.summary()
        assert steps_of(rank.timer, "forward") == steps_of(rank.timer, "step")
    forward, step, truth_ms = summary["forward"], summary["step"], sum(map(ms, range(4050)))
    assert (forward.count, summary.counts) == (4050, {"samples": 8100})
    assert 100 < forward.gpu_ms.measured == step.gpu_ms.measured < 450
    assert forward.gpu_ms.total == pytest.approx(truth_ms, rel=0.07)
    assert step.gpu_ms.total == pytest.approx(truth_ms, rel=0.07)
    assert step.host_ms.self_total == pytest.approx(0, abs=0.01)
    assert set(values(only_run(logdir), "calls/forward")) == {1}
    assert values(only_run(logdir), "gpu_ms/step")[-1] == pytest.approx(1, rel=0.25)


def test_steps_that_are_only_counted_are_no_self_time_of_the_region_around_them(logdir):
    with running(logdir, budget=0.01) as rank:
        with rank.timer("epoch"):
            train(rank, 1000)
            rank.wait(30)
        summary = rank.timer.summary()
    assert summary["epoch/forward"].host_ms.measured < 500
    assert summary["epoch"].host_ms.self_total == pytest.approx(30, abs=1)


def test_a_budget_times_few_of_the_steps_that_are_all_overhead(no_cuda):
    with Timer(logdir=None, budget=0.01) as timer:
        for _ in timer.steps(range(20_000)):
            repeat(timer, "forward")
    forward = timer.summary()["forward"]
    assert forward.count == 20_000
    assert 16 < forward.host_ms.measured < 5000


def test_steps_that_can_afford_it_are_all_timed(logdir):
    with running(logdir, budget=0.01) as rank:
        train(rank, 100, lambda step: 20)
    assert totals(only_run(logdir))["forward"].gpu_ms.measured == 100


def test_a_stall_in_a_step_that_is_only_counted_is_seen(logdir):
    with running(logdir, budget=0.01) as rank:
        train(rank, 2000, lambda step: 500 if step == 1501 else 1)
        assert 1501 not in steps_of(rank.timer, "step")
    step = totals(only_run(logdir))["step"].host_ms
    assert (step.measured, step.maximum) == (2000, pytest.approx(500, rel=0.1))
    steps = [point.steps for point in logged(only_run(logdir)) if point.steps]
    assert max(steps, key=lambda each: each.slowest_ms).slowest == 1501


def test_ranks_time_the_same_steps_and_a_slower_one_times_those_and_more(logdir):
    timed = []
    for number, ms in enumerate([1, 1, 4]):
        with running(logdir, rank=number, budget=0.01) as rank:
            train(rank, 1500, lambda step, ms=ms: ms, start=1001)
            timed.append(set(steps_of(rank.timer, "step")))
    assert timed[0] == timed[1] < timed[2]
    assert len(timed[2]) < 1000


@pytest.mark.parametrize("period", [2, 3, 10, 16])
def test_the_timed_steps_lock_onto_no_period(period):
    places = collections.Counter(timed_step(32 * block, 32) % period for block in range(8000))
    assert [places[n] for n in range(period)] == pytest.approx([8000 / period] * period, rel=0.2)


def test_step_numbers_that_jump_are_sampled_fairly(logdir):
    with running(logdir, budget=0.01) as rank:
        for step in range(0, 40_000, 10):
            rank.timer.step(step)
            with rank.timer("forward"):
                rank.wait(1)
    forward = totals(only_run(logdir))["forward"]
    assert forward.host_ms.measured < 1000
    assert forward.host_ms.weight == pytest.approx(forward.calls, rel=0.25)


def test_a_region_that_is_only_counted_still_has_a_result_and_can_raise(no_cuda):
    with Timer(logdir=None, budget=0.01) as timer:
        for step in timer.steps(range(2000)):
            with timer("forward"), timer("inner") as inner:
                pass
            with pytest.raises(KeyError), timer("failing"):
                raise KeyError
            result = inner.result()
            assert (result.path, result.step, result.occurrence) == ("forward/inner", step, step)
            assert result.host_ms >= 0
    summary, text = timer.summary(), io.StringIO()
    assert summary["forward/inner"].count == summary["failing"].raised == 2000
    assert summary["forward/inner"].host_ms.measured < 2000
    timer.print_report(file=text)
    assert "forward/inner: of 2,000 calls" in text.getvalue()

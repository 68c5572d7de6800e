import asyncio
import threading
import time
import types
import weakref

import pytest

from tests.client.support import counts, only_run, repeat, runs
from tests.support.logs import points, values

pytestmark = pytest.mark.usefixtures("no_cuda")


def steps_of(timer, path):
    return [each.step for each in timer.history() if each.path == path]


def test_steps_count_on_across_epochs_and_keep_the_length(timer):
    loader = timer.steps("ab", start=10)
    assert len(loader) == 2
    assert [batch for _ in range(2) for batch in loader] == list("abab")
    assert list(timer.steps([])) == []
    assert list(timer.steps(iter("c"))) == ["c"]
    assert steps_of(timer, "step") == steps_of(timer, "data") == [10, 11, 12, 13, 14]


def test_accumulated_calls_are_totalled_per_step(cuda, timer, logdir):
    with cuda.holding():
        cuda.launch(500)  # keeps the stream busy, so that no idle gap is timed
        for _ in timer.steps(range(12), accumulate=4):
            with timer("forward"):
                cuda.launch(5)
    with timer("checkpoint"):
        pass
    timer.close()
    assert steps_of(timer, "forward") == [0] * 4 + [1] * 4 + [2] * 4
    assert values(only_run(logdir), "calls/forward")[-1] == 4
    assert values(only_run(logdir), "gpu_ms/forward")[-1] == pytest.approx(20, rel=0.5)


def test_a_short_last_step_counts(timer):
    assert len(list(timer.steps(range(5), accumulate=2))) == 5
    assert counts(timer) == {"data": 5, "step": 3}


def test_step_serves_a_while_loop(timer):
    for number in (None, None, 7, 7, None):
        timer.step(number)
        repeat(timer, "forward")
    timer.close()
    assert steps_of(timer, "forward") == [0, 1, 7, 7, 8]
    assert steps_of(timer, "step") == [0, 1, 7, 8]


@pytest.mark.parametrize("leave", ["break", "interrupt", "loader error"])
def test_leaving_the_loop_ends_the_step(timer, leave):
    def loader():
        yield 0
        if leave == "loader error":
            raise KeyboardInterrupt
        yield 1

    try:
        for batch in timer.steps(loader()):
            if batch and leave == "break":
                break
            if batch:
                raise KeyboardInterrupt
    except KeyboardInterrupt:
        pass
    repeat(timer, "after")
    assert counts(timer) == {"data": 2, "step": 2, "after": 1}
    assert timer.summary()["after"].parent is None


def test_time_between_loops_belongs_to_no_step(timer):
    held = iter(timer.steps(range(5)))
    next(held)
    time.sleep(0.05)
    began = time.perf_counter()
    list(timer.steps(range(2)))
    second_loop_ms = (time.perf_counter() - began) * 1e3
    step = timer.summary()["step"]
    assert (step.count, step.host_ms.measured) == (3, 2)
    assert step.host_ms.max <= second_loop_ms


def test_the_loop_alone_holds_the_batch(timer):
    class Batch:
        pass

    for batch in timer.steps(Batch() for _ in range(2)):
        alive = weakref.ref(batch)
        del batch
        assert alive() is None


def test_a_phase_is_kept_out_of_the_step_which_stands_still(cuda, timer):
    began = time.perf_counter()
    with timer("epoch"):
        for _ in timer.steps(range(2)):
            with timer("hooks"), timer.phase("eval"):
                for _ in timer.steps(range(3)):
                    with timer("forward"):
                        cuda.launch(30)
                        time.sleep(0.03)
    whole_ms = (time.perf_counter() - began) * 1e3
    summary = timer.summary()
    assert steps_of(timer, "epoch/eval/forward") == [0, 0, 0, 1, 1, 1]
    assert counts(timer)["epoch/step"] == 2
    assert counts(timer)["epoch/eval/step"] == 6
    for clock in ("host_ms", "gpu_ms"):
        ms = {path: getattr(region, clock).total for path, region in summary.items()}
        assert ms["epoch/eval"] >= 179
        assert ms["epoch/hooks"] <= ms["epoch/step"] <= ms["epoch"] - ms["epoch/eval"] + 0.01
    assert summary.total_host_ms == summary["epoch"].host_ms.total <= whole_ms


def test_a_phase_has_one_point_at_its_step(timer, logdir):
    for _ in range(2):
        list(timer.steps(range(4)))
        with timer.phase("eval"):
            for _ in range(3):
                timer.step()
                repeat(timer, "forward")
                timer.flush()
        timer.flush()
    timer.close()
    assert points(only_run(logdir))["calls/eval/forward"] == [(3, 1), (7, 1)]


def test_a_label_named_step_does_not_spoil_the_step(timer):
    for _ in timer.steps(range(3)):
        repeat(timer, "step")
    assert counts(timer) == {"data": 3, "step": 3, "step/step": 3}


def test_a_cell_run_twice_counts_on_unless_it_starts_over(timer, logdir):
    for start in (None, None, 0):
        timer.configure(logdir=logdir, run="job")
        list(timer.steps(range(4), start=start))
        timer.flush()
    timer.close()
    last = {name: points(run)["host_ms/step"][-1][0] for name, run in runs(logdir).items()}
    assert last == {"rank0-cpu": 7, "rank0-cpu.2": 3}


def test_counts_give_rates_over_the_steps_own_time(timer, logdir):
    for _ in timer.steps(range(4)):
        timer.count(samples=8)
        other = threading.Thread(target=lambda: timer.count(tokens=100))
        other.start()
        other.join()
        with timer.phase("eval"):
            time.sleep(0.01)
            timer.count(samples=1)
    timer.close()
    summary = timer.summary()
    assert summary.counts == {"samples": 32, "tokens": 400, "eval/samples": 4}
    assert summary.per_second["samples"] == pytest.approx(32e3 / summary["step"].host_ms.total)
    assert 0 < summary.per_second["eval/samples"] <= 101
    assert values(only_run(logdir), "per_second/tokens")


def test_a_step_ends_with_the_region_around_it(cuda, timer):
    for _ in range(2):
        with timer("epoch"):
            for _ in range(3):
                timer.step()
                repeat(timer, "forward")
    assert counts(timer) == {"epoch": 2, "epoch/step": 6, "epoch/forward": 6}
    assert not any(each.overlapped for each in timer.history())


def test_each_step_may_have_a_thread_of_its_own(timer):
    for _ in range(3):
        thread = threading.Thread(target=timer.step)
        thread.start()
        thread.join()
    timer.close()
    assert steps_of(timer, "step") == [0, 1, 2]


def test_without_steps_counts_go_by_the_time_between_them(timer):
    began = time.perf_counter()
    for _ in range(3):
        with timer("request"):
            time.sleep(0.01)
        timer.count(tokens=10)
    assert 30 / (time.perf_counter() - began) <= timer.summary().per_second["tokens"] <= 1050


def test_tensors_are_counted_unless_that_would_wait_for_the_gpu(timer):
    timer.count(tokens=types.SimpleNamespace(is_cuda=False, item=lambda: 7))
    with pytest.raises(ValueError, match="would wait for the GPU"):
        timer.count(tokens=types.SimpleNamespace(is_cuda=True))
    assert timer.summary().counts == {"tokens": 7}


def test_a_count_of_something_else_between_loops_lowers_no_rate(clocked):
    def batches():
        yield from range(10)
        clocked.count(samples=20)  # in the fetch that ends the loop

    for _ in clocked.steps(batches()):
        clocked.spend(100)
        clocked.count(samples=8)
    clocked.spend(5000)
    clocked.count(checkpoints=1)
    assert clocked.summary().per_second["samples"] == pytest.approx(100)


def test_steps_of_several_threads_may_end_in_the_reverse_order(timer):
    def loop(depth):
        for _ in timer.steps(range(1)):
            if depth:
                thread = threading.Thread(target=loop, args=(depth - 1,))
                thread.start()
                thread.join()

    loop(2)
    assert timer.flush()
    assert steps_of(timer, "step") == [2, 1, 0]


def test_a_phase_that_outlives_the_region_around_its_step_leaves_that_as_it_ended(clocked):
    async def save(may_end):
        with clocked.phase("save"):
            await may_end.wait()

    async def train():
        may_end = asyncio.Event()
        with clocked("epoch"):
            clocked.spend(100)
            for _ in clocked.steps(range(1)):
                saving = asyncio.create_task(save(may_end))
                await asyncio.sleep(0)
                clocked.spend(10)
        clocked.spend(500)
        may_end.set()
        await saving

    asyncio.run(train())
    epoch = clocked.summary()["epoch"].host_ms
    assert (epoch.total, epoch.self_total) == pytest.approx((110, 100))


def test_a_cancelled_step_says_nothing_of_how_the_counted_ones_are_divided(clocked):
    clocked.configure(budget=0.01)
    stepper = clocked.session.stepper
    for number in range(2500):
        is_cancelled = number % 5 == 4
        clocked.step(number)
        with clocked("forward"):
            clocked.spend(0.1 if is_cancelled else 0.9)
        clocked.spend(0.1)
        if is_cancelled:
            stepper.cancel_step(stepper.training_step)
    assert clocked.summary()["step"].host_ms.self_total == pytest.approx(2000 * 0.1)

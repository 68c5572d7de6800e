"""A loop within a step is part of that step. A loop after one that was left is not."""

import itertools

import pytest

from tests.client.support import counts, spent_ms, step_numbers


def progress_bar(iterable):
    for item in iterable:  # noqa: UP028 - as tqdm does
        yield item


def inner_loop(timer, wrap=iter):
    for _ in wrap(timer.steps(range(4))):
        with timer("actor"):
            timer.spend(5)


@pytest.mark.parametrize("wrap", [iter, enumerate, progress_bar])
def test_a_loop_within_a_step_makes_no_steps(clocked, wrap):
    for _ in wrap(clocked.steps(range(3))):
        with clocked("rollout"):
            clocked.spend(200)
        with clocked("update"):
            inner_loop(clocked, wrap)
    assert counts(clocked) == {
        "data": 3, "rollout": 3, "update/data": 12, "update/actor": 12, "update": 3, "step": 3
    }  # fmt: skip
    assert spent_ms(clocked) == {"rollout": 600, "update/actor": 60, "update": 60, "step": 660}


def test_the_same_within_a_while_loop_of_step_calls(clocked):
    number = 0
    while number < 3:
        clocked.step()
        number += 1
        if number == 2:
            continue
        inner_loop(clocked)
    clocked.close()
    assert (counts(clocked)["step"], spent_ms(clocked)) == (3, {"actor": 40, "step": 40})


def test_the_same_where_a_helper_takes_the_batches(clocked):
    batches = iter(clocked.steps(range(9)))

    def next_batch():
        return next(batches)

    for _ in range(3):
        next_batch()
        inner_loop(clocked)
    clocked.close()
    assert (counts(clocked)["step"], spent_ms(clocked)) == (3, {"actor": 60, "step": 60})


def test_two_timed_loaders_side_by_side_make_one_step(clocked):
    for _ in zip(clocked.steps("abc"), clocked.steps("xyz"), strict=False):
        clocked.spend(10)
    assert (counts(clocked), spent_ms(clocked)) == ({"data": 6, "step": 3}, {"step": 30})


def test_a_loop_within_a_phase_s_step(clocked):
    with clocked.phase("eval"):
        for _ in clocked.steps(range(2)):
            inner_loop(clocked)
    assert counts(clocked)["eval/step"] == 2
    assert spent_ms(clocked) == {"eval/actor": 40, "eval/step": 40, "eval": 40}


@pytest.mark.parametrize("how", ["break", "peek", "islice", "step"])
def test_a_loop_after_one_that_was_left_has_its_own_steps(clocked, how):
    for _ in range(2):
        with clocked("set_up"):
            held = iter(clocked.steps(range(9)))
        if how == "break":
            for _ in held:
                break
        elif how == "islice":
            for _ in itertools.islice(held, 1):
                pass
        elif how == "step":
            for _ in range(1):
                clocked.step()
        else:
            peek_then_train(clocked, held)
            continue
        clocked.spend(1000)
        inner_loop(clocked)
    assert counts(clocked)["step"] == 2 * (1 + 4)
    assert spent_ms(clocked) == {"actor": 40, "step": 40}


def peek_then_train(timer, held):
    with timer("unused"):
        pass
    next(held)
    inner_loop(timer)


def test_an_error_in_the_inner_loader_passes_through_the_step(clocked):
    def broken():
        yield 0
        raise KeyError

    for _ in clocked.steps(range(2)):
        with pytest.raises(KeyError), clocked("update"):
            list(clocked.steps(broken()))
    summary = clocked.summary()
    assert (summary["step"].count, summary["step"].raised) == (2, 0)
    assert summary["update/data"].raised == 2


def test_a_peek_in_a_loop_over_trials_swallows_no_steps(clocked):
    held = []

    def peek():
        held.append(iter(clocked.steps(range(9))))
        next(held[-1])

    for _ in range(2):
        peek()
        inner_loop(clocked)
    assert counts(clocked)["step"] == 2 * (1 + 4)


def test_each_stage_that_keeps_its_iterator_has_its_steps(clocked):
    held = []

    def stage():
        held.append(iter(clocked.steps(itertools.count())))
        for _ in range(5):
            next(held[-1])

    for _ in range(3):
        stage()
    clocked.close()
    assert counts(clocked)["step"] == 15


def test_a_step_call_in_a_helper_has_its_inner_loop(clocked):
    def iteration():
        (lambda: clocked.step())()
        inner_loop(clocked)

    for _ in range(3):
        iteration()
    clocked.close()
    assert counts(clocked)["step"] == 3


def test_an_inner_loop_that_numbers_its_steps_makes_them(clocked):
    for epoch in clocked.steps(range(1)):
        list(clocked.steps(range(4), start=10 + epoch))
    assert step_numbers(clocked) == [10, 11, 12, 13]

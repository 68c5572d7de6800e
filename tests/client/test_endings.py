"""A run that an error ends is logged as failed, and no other is."""

import contextlib
import multiprocessing
import sys

import pytest

from gpumond.client import Timer
from gpumond.model.points import Ending, OutOfMemory
from tests.client.support import calls, logged, only_run, run_program, runs

ERRORS = [
    (ZeroDivisionError(), "ZeroDivisionError"),
    (KeyboardInterrupt(), "KeyboardInterrupt"),
    (SystemExit(3), "status 3"),
    (SystemExit("no data"), "status 1"),
    (SystemExit(0), None),
    (SystemExit(), None),
    (SystemExit(True), "status 1"),
]


def ending(run):
    (found,) = logged(run, Ending)
    return found.error


@pytest.mark.parametrize(("error", "name"), ERRORS, ids=repr)
@pytest.mark.parametrize(
    "closing", [lambda timer: timer, contextlib.closing], ids=["with", "close"]
)
def test_an_error_that_is_under_way_when_a_timer_closes(logdir, closing, error, name):
    def train():
        with closing(Timer(logdir=logdir)) as timer:
            for _ in timer.steps(range(3)):
                raise error

    with pytest.raises(type(error)):
        train()
    assert ending(only_run(logdir)) == name


def test_an_exhausted_iterator_is_a_failure_only_if_it_leaves_the_block(tmp_path):
    with pytest.raises(StopIteration), Timer(logdir=tmp_path / "a") as timer, timer("data"):
        next(iter([]))
    timer = Timer(logdir=tmp_path / "b")
    try:
        timer("data")(next)(iter([]))
    except StopIteration:
        timer.close()
    assert [ending(only_run(tmp_path / name)) for name in "ab"] == ["StopIteration", None]


@pytest.mark.parametrize("go_on", [Timer.step, lambda timer: list(timer.steps([0]))])
def test_a_second_try_within_an_except_clause_has_not_failed(timer, logdir, go_on):
    try:
        with timer("forward"):
            raise MemoryError
    except MemoryError:
        go_on(timer)
        timer.close()
    assert ending(only_run(logdir)) is None


def test_a_close_at_exit_knows_of_the_crash(logdir):
    source = """
        import atexit
        from gpumond.client import timer
        atexit.register(timer.close)
        for step in timer.steps(range(3)):
            1 / (2 - step)
    """
    run_program(source, status=1)
    assert ending(only_run(logdir)) == "ZeroDivisionError"


def test_an_error_that_pytest_has_caught_is_no_crash(logdir):
    source = """
        import pytest
        from gpumond.client import timer

        @pytest.mark.xfail
        @timer("x")
        def test(): assert False
    """
    run_program(source, launcher=["-m", "pytest"])
    assert ending(only_run(logdir)) is None


def test_an_exit_that_answers_an_error_names_that(logdir):
    def train():
        with Timer(logdir=logdir) as timer:
            try:
                timer.step(7)
                raise RuntimeError("CUDA out of memory.")
            except RuntimeError:
                sys.exit(1)

    with pytest.raises(SystemExit):
        train()
    assert ending(only_run(logdir)) == "RuntimeError"
    assert [failure.step for failure in logged(only_run(logdir), OutOfMemory)] == [7]


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
@pytest.mark.parametrize("whose", ["shared", "own", "shared since the import"])
def test_children_of_multiprocessing(logdir, method, whose):
    """The last one ends as a rank of torch's `mp.spawn` does. The parent's error is none's."""
    run_program(f"""
        import multiprocessing, sys, threading
        from gpumond.client import Timer, timer as shared

        if "import" in "{whose}":
            shared()(int)()

        def train(rank):
            timer = Timer() if "{whose}" == "own" else shared
            first_use = threading.Thread(target=timer(f"child{{rank}}")(int))
            first_use.start()
            first_use.join()
            if rank in (1, 2):
                sys.exit(3 * (rank - 1))
            try:
                1 / (rank < 3)
            except ZeroDivisionError:
                if rank == 3:
                    raise
                sys.exit(1)

        if __name__ == "__main__":
            try:
                raise MemoryError
            except MemoryError:
                for rank in range(5):
                    new_child = multiprocessing.get_context("{method}").Process
                    (child := new_child(target=train, args=[rank])).start()
                    child.join()
    """)
    timed = {path: run for run in runs(logdir).values() for path in calls(run)}
    found = [ending(timed[f"child{rank}"]) for rank in range(5)]
    assert found[:3] == [None, None, "status 3"]
    assert found[3] == found[4] in ("ZeroDivisionError", "status 1")  # by the version of Python


def test_an_error_in_the_place_of_one_that_was_outlived_is_a_failure(timer, logdir):
    try:
        raise MemoryError
    except MemoryError:
        timer.step()
    try:
        raise MemoryError
    except MemoryError:
        timer.close()
    assert logged(only_run(logdir), Ending) == [Ending("MemoryError")]

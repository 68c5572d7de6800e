"""A run that an error ends is logged as failed, and no other is."""

import contextlib
import multiprocessing
import sys

import pytest

from gpumond.client import Timer
from gpumond.model.points import Ending, OutOfMemory
from tests.client.support import logged, only_run, repeat, run_program, runs

ERRORS = [
    (ZeroDivisionError(), "ZeroDivisionError"),
    (KeyboardInterrupt(), "KeyboardInterrupt"),
    (SystemExit(3), "status 3"),
    (SystemExit("no data"), "status 1"),
    (SystemExit(0), None),
    (SystemExit(), None),
    (StopIteration(), None),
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


def test_a_second_try_within_an_except_clause_is_a_run_of_its_own(logdir):
    try:
        raise MemoryError
    except MemoryError:
        with Timer(logdir=logdir) as timer:
            repeat(timer, "x")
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
def test_children_of_multiprocessing(logdir, method):
    """The last one ends as a rank of torch's `mp.spawn` does."""
    run_program(f"""
        import multiprocessing, sys, threading
        from gpumond.client import timer

        def train(rank):
            timer.configure(rank=rank)
            first_use = threading.Thread(target=timer("x")(int))
            first_use.start()
            first_use.join()
            if rank == 1:
                sys.exit(0)
            if rank == 2:
                sys.exit(3)
            try:
                1 / (rank < 3)
            except ZeroDivisionError:
                if rank == 3:
                    raise
                sys.exit(1)

        if __name__ == "__main__":
            for rank in range(5):
                child = multiprocessing.get_context("{method}").Process(target=train, args=[rank])
                child.start()
                child.join()
    """)
    found = {name: ending(run) for name, run in runs(logdir).items()}
    found = [found[f"rank{rank}-cpu"] for rank in range(5)]
    assert found[:3] == [None, None, "status 3"]
    assert found[3] == found[4] in ("ZeroDivisionError", "status 1")  # by the version of Python

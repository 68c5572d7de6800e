"""What probes build on: where each thread is, and the boundary between two steps."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpumond.client import Timer
from tests.client.support import counts
from tests.report.simulation import running

pytestmark = pytest.mark.usefixtures("no_cuda")


def test_another_thread_sees_the_step_and_region_of_each_thread(timer):
    main, positions = threading.get_ident(), timer.session.recorder.positions

    @timer("serve")
    def look():
        return {thread == main: (at.step, at.path) for thread, at in positions().items()}

    with ThreadPoolExecutor(1) as pool:
        for step in timer.steps(range(3)):
            with timer("forward"), timer("attention"), timer():
                seen = pool.submit(look).result()
            assert seen == {True: (step, "forward/attention"), False: (step, "serve")}
            assert pool.submit(look).result()[True] == (step, "step")
    assert positions() == {}


def test_steps_that_are_only_counted_have_positions_too():
    with Timer(logdir=None, budget=0.01) as timer:
        for step in timer.steps(range(500)):
            with timer("forward"):
                (position,) = timer.session.recorder.positions().values()
            assert (position.step, position.path) == (step, "forward")


def test_actions_at_the_boundary_come_when_due_and_not_in_phases(logdir):
    each, rare = [], []
    with running(logdir) as rank:
        rank.timer.session.boundary.add("note", each.append)
        rank.timer.session.boundary.add("note", rare.append, interval_s=0.25)
        for _ in rank.timer.steps(range(7)):
            rank.wait(100)
            with rank.timer.phase("eval"):
                list(rank.timer.steps(range(2)))
    assert (each, rare) == ([0, 1, 2, 3, 4, 5, 6], [0, 3, 6])


def test_an_action_that_fails_is_said_once_and_harms_nothing(timer, capsys):
    timer.session.boundary.add("divide", lambda step: 1 / 0)
    assert len(list(timer.steps(range(3)))) == counts(timer)["step"] == 3
    assert capsys.readouterr().err.count("Cannot divide") == 1

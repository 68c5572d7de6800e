import contextlib

import pytest

from gpumond.client import Timer
from tests.client.support import timer_on
from tests.standins.cuda import Cuda


@pytest.fixture
def logdir(tmp_path):
    return tmp_path / "runs"


@pytest.fixture
def timer(logdir):
    with Timer(logdir=logdir, run="job") as timer:
        yield timer


@pytest.fixture
def limited(logdir):
    """Makes a timer like `timer`, with other limits. No probe or collection counts against them."""
    with contextlib.ExitStack() as timers:
        yield lambda **limits: timers.enter_context(
            timer_on(runs_probes=False, gc_callbacks=[], **limits)(logdir=logdir, run="job")
        )


@pytest.fixture
def cuda(monkeypatch, timer):
    """The stand-in. It fails the test if the client did what the real driver would punish."""
    cuda = Cuda().install(monkeypatch.setattr)
    yield cuda
    timer.close()
    assert cuda.violations == []


@pytest.fixture
def no_cuda(monkeypatch):
    """As on a machine without a GPU, even where an earlier test has used one."""
    Cuda(in_use=()).install(monkeypatch.setattr)


@pytest.fixture
def clocked(no_cuda, limited):
    """A timer on a clock that only `timer.spend(ms)` moves."""
    now = [0.0]
    timer = limited(clock=lambda: now[0])
    timer.spend = lambda ms: now.__setitem__(0, now[0] + ms / 1e3)
    return timer

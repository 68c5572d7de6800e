"""Running an unedited loop under `instrument()`, in a process of its own and on a clock of ours."""

import dataclasses
import functools
import multiprocessing
import os
import traceback

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

_now = [0.0]


def spend(ms):
    _now[0] += ms / 1e3


class _Costly(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        spend(100)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        spend(200)
        return gradient


class Net(nn.Module):
    """Its forward takes 100 ms, and its backward 200."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 2)

    def forward(self, x):
        return _Costly.apply(self.layer(x))


class Sgd(torch.optim.SGD):
    """An update takes 30 ms, and calls the base class."""

    def step(self, closure=None):
        spend(30)
        return super().step(closure)


class Samples(Dataset):
    """A sample takes 10 ms."""

    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        spend(10)
        return torch.ones(2), 0


def loader(batches):
    """A batch has 4 samples, and takes 40 ms."""
    return DataLoader(Samples(4 * batches), batch_size=4)


def model_and_optimizer():
    model = Net()
    return model, Sgd(model.parameters(), lr=0.01)


@dataclasses.dataclass
class Found:
    calls: dict
    usual_ms: dict  # the median of a call
    total_ms: dict
    counts: dict
    source: str
    value: object


def _child(program, arguments, directory, connection):
    from gpumond.client import instrument, timer
    from gpumond.client.session import Session

    os.chdir(directory)
    system = dataclasses.replace(timer.session.system, clock=lambda: _now[0], runs_probes=False)
    timer.session = Session(system, timer.session.configuration)
    timer.configure(logdir="runs", run="job")
    instrument()
    try:
        value = program(*arguments)
        timer.close()
        summary, history = timer.summary(), timer.history()
        times = {path: sorted(e.host_ms for e in history if e.path == path) for path in summary}
        found = Found(
            {path: region.count for path, region in summary.items()},
            {path: round(ms[len(ms) // 2]) for path, ms in times.items() if ms},
            {path: round(sum(ms)) for path, ms in times.items()},
            summary.counts,
            timer.session.source,
            value,
        )
        connection.send(found)
    except BaseException:  # noqa: BLE001
        connection.send(traceback.format_exc())


@functools.cache
def _context():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch._dynamo", "pytest", __name__])
    return context


def instrumented(program, *arguments):
    ours, theirs = _context().Pipe()
    process = _context().Process(target=_child, args=(program, arguments, os.getcwd(), theirs))
    process.start()
    theirs.close()
    found = ours.recv()
    process.join()
    assert isinstance(found, Found), found
    return found

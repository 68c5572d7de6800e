"""What `gpumond run` adds to an unedited loop: its hooks, timer, stack samples and daemon.

One process under `run` takes turns with and without all that, in a shuffled order. Separate
processes would differ by more than that.
"""

import argparse
import contextlib
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from gpumond.client import timer
from gpumond.client.probes.sampling import ticks

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def optimizer_hooks() -> list[dict[int, Any]]:
    module = sys.modules["torch.optim.optimizer"]
    return [module._global_optimizer_pre_hooks, module._global_optimizer_post_hooks]


_may_sample = threading.Event()
_samples: list[float | None] = []  # of this turn


def gate_the_sampler(*, at_first_rate: bool) -> None:
    """It keeps the rate of a run's first seconds, or goes to that of a longer run within a few."""
    wait = ticks.Ticks.wait

    def gated(*args: Any, **kwargs: Any) -> float | None:
        _may_sample.wait()
        _samples.append(weight_s := wait(*args, **kwargs))
        return weight_s

    ticks.Ticks.wait = gated
    ticks._AT_FULL_RATE_S = 1e9 if at_first_rate else 2.0
    _may_sample.set()


@contextlib.contextmanager
def unsampled() -> Iterator[None]:
    _may_sample.clear()
    try:
        yield
    finally:
        _may_sample.set()


@contextlib.contextmanager
def bare() -> Iterator[None]:
    """torch's own functions are back, and the daemon, which is our parent, stands still."""
    places = [
        (torch.nn.Module, "__call__"),
        (torch.autograd, "backward"),
        (DataLoader, "__iter__"),
        (torch.utils.data.dataloader._BaseDataLoaderIter, "__next__"),
    ]
    timer.session.hooks.catch_up()  # which puts back any hooks that are lifted
    with unsampled(), contextlib.ExitStack() as undo:
        for owner, name in places:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, getattr(owner, name).__wrapped__)
        for table in optimizer_hooks():
            undo.callback(table.update, dict(table))
            table.clear()
        os.kill(os.getppid(), signal.SIGSTOP)
        undo.callback(os.kill, os.getppid(), signal.SIGCONT)
        yield


def training(model: Any, inputs: Any, steps: int, *, bf16: bool) -> Callable[[], float]:
    """Gives a turn, which gives its seconds a step."""
    batch = [inputs.to(DEVICE), torch.randint(10, (len(inputs),), device=DEVICE)]
    loader = DataLoader(range(steps * len(inputs)), len(inputs), collate_fn=lambda _: batch)
    optimizer = torch.optim.AdamW(model.to(DEVICE).parameters(), lr=1e-5)

    def turn() -> float:
        began = time.perf_counter()
        for x, y in loader:
            with torch.autocast(DEVICE, torch.bfloat16, enabled=bf16):
                loss = torch.nn.functional.cross_entropy(model(x), y)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        loss.item()
        if optimizer_hooks()[0] and (consumer := timer.session.thread):
            consumer.run_pass(1.0)  # or the next turn would pay for this one's last marks
        return (time.perf_counter() - began) / steps

    return turn


def mlp(steps: int = 512) -> Callable[[], float]:
    width = 512 if DEVICE == "cuda" else 32
    layers = [m for _ in range(8) for m in (torch.nn.Linear(width, width), torch.nn.ReLU())]
    return training(torch.nn.Sequential(*layers), torch.randn(width // 2, width), steps, bf16=False)


def resnet(steps: int = 30) -> Callable[[], float]:
    import torchvision

    return training(torchvision.models.resnet50(), torch.randn(128, 3, 224, 224), steps, bf16=True)


def measure(name: str, turn: Callable[[], float], length_s: float, left_out: Any) -> None:
    with_run = turn

    def without() -> float:
        with left_out():
            return turn()

    for _ in range(4):
        turn()
    percents, bare_ms, rates, deadline = [], [], [], time.monotonic() + length_s
    while time.monotonic() < deadline or len(percents) < 3:
        seconds, rate = {}, {}
        for each in random.sample([with_run, without], 2):
            _samples.clear()
            began = time.monotonic()
            seconds[each] = each()
            rate[each] = len(_samples) / (time.monotonic() - began)
        rates.append(rate[with_run] - rate[without])
        percents.append(100 * (seconds[with_run] / seconds[without] - 1))
        bare_ms.append(seconds[without] * 1e3)
    medians = [statistics.median(random.choices(percents, k=len(percents))) for _ in range(500)]
    slowdown = f"{statistics.median(percents):.2f}% +- {statistics.stdev(medians):.2f}"
    step = f"a step of {statistics.median(bare_ms):.2f} ms"
    samples = f"at {statistics.fmean(rates):.1f} samples a second"
    print(f"{name}: {step} is {slowdown} slower, in {len(percents)} rounds, {samples}", flush=True)


def main() -> None:
    benches = {"mlp": mlp, "resnet": resnet}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bench", choices=benches)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--steps", type=int, help="of a turn")
    parser.add_argument("--samples", choices=["first", "later"], help="measure only the sampler")
    parser.add_argument("--under-run", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.under_run:
        gate_the_sampler(at_first_rate=options.samples == "first")
        left_out = unsampled if options.samples else bare
        bench = benches[options.bench]
        turn = bench(options.steps) if options.steps else bench()
        measure(options.bench, turn, options.seconds, left_out)
        return
    with tempfile.TemporaryDirectory() as logdir:
        run = [sys.executable, "-m", "gpumond", "run", "--logdir", logdir, "--"]
        sys.exit(subprocess.call([*run, sys.executable, *sys.argv, "--under-run"]))


if __name__ == "__main__":
    main()

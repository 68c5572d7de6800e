"""What the timer costs, against other ways to time a region.

All timers take turns in one process, in a shuffled order. Ours logs to a temporary directory with
its default settings, but takes no stack samples. Each turn is timed until the timer has read all
its events.
"""

import argparse
import contextlib
import itertools
import platform
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from timers import Contender, kinds

from gpumond.client import Timer

DEVICE = "cuda"
OURS = ("gpumond", "gpumond, budget", "baseline", "baseline, budget")
PEERS = ("torch events", "worker", "synchronizing", "TraceML")

Rows = dict[str, dict[str, float]]
Contenders = Callable[..., dict[str, Contender]]


class Turn(NamedTuple):
    wall_s: float
    cpu_s: float  # of all threads
    caller_cpu_s: float


def clocks() -> Turn:
    return Turn(time.perf_counter(), time.process_time(), time.thread_time())


def take_turns(
    timers: Mapping[str, Contender], work: Callable[[Contender], None], length_s: float
) -> dict[str, list[Turn]]:
    """A round of warm-up, and then at least three, until `length_s` has passed."""
    turns: dict[str, list[Turn]] = {name: [] for name in timers}
    for round_number in itertools.count():
        if round_number == 1:
            deadline = time.monotonic() + length_s
        if round_number > 3 and time.monotonic() > deadline:
            break
        for name in random.sample(list(timers), len(timers)):
            began = clocks()
            work(timers[name])
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            timers[name].finish()
            turns[name].append(Turn(*(b - a for a, b in zip(began, clocks(), strict=True))))
    for timer in timers.values():
        timer.close()
    return {name: own[1:] for name, own in turns.items()}


def empty_regions(region: Callable[[str], AbstractContextManager[Any]], count: int) -> None:
    for _ in range(count):
        with region("empty"):
            pass


def bench_empty(contenders: Contenders, length_s: float) -> Rows:
    count, timers = 4000, contenders("bare list", "gpumond", "baseline", *PEERS)
    turns = take_turns(timers, lambda timer: empty_regions(timer.region, count), length_s / 16)

    def cost_us(name: str, clock: str = "cpu_s") -> float:
        return statistics.median(getattr(turn, clock) for turn in turns[name]) / count * 1e6

    return {
        name: {
            "CPU, us": cost_us(name),
            "of the caller": cost_us(name, "caller_cpu_s"),
            "x bare list": cost_us(name) / cost_us("bare list"),
        }
        for name in timers
    }


def empty_steps(timer: Contender, count: int) -> None:
    region = timer.region
    for _ in timer.steps(range(count)):
        with region("forward"):
            pass
        with region("backward"):
            pass
        with region("optimizer"):
            pass


def bench_host(contenders: Contenders, length_s: float) -> Rows:
    """It comes first, while CUDA is not yet in use."""
    count = 5000
    turns = take_turns(contenders(*OURS), lambda timer: empty_steps(timer, count), length_s / 8)
    rows = {}
    for name, own in turns.items():
        rows[name] = {"CPU, us a step": statistics.median(turn.cpu_s for turn in own) / count * 1e6}
        if others := turns.get(name.replace("gpumond", "baseline")):
            pairs = zip(own, others, strict=True)
            rows[name]["x baseline"] = statistics.median(a.cpu_s / b.cpu_s for a, b in pairs)
    return rows


def bench_disabled(contenders: Contenders, length_s: float) -> Rows:
    count = 50_000
    regions = {"nullcontext": contextlib.nullcontext, "gpumond, disabled": Timer(enabled=False)}
    seconds: dict[str, list[float]] = {name: [] for name in regions}
    for _, name in itertools.product(range(15), regions):
        began = time.perf_counter()
        empty_regions(regions[name], count)
        seconds[name].append(time.perf_counter() - began)
    costs = {name: statistics.median(times) / count * 1e6 for name, times in seconds.items()}
    return {name: {"us": us, "x empty": us / costs["nullcontext"]} for name, us in costs.items()}


def training(
    model: torch.nn.Module, batches: list[tuple[torch.Tensor, torch.Tensor]], *, bf16: bool
) -> Callable[[Contender], None]:
    optimizer = torch.optim.AdamW(model.to(DEVICE).parameters(), lr=1e-5)

    def train(timer: Contender) -> None:
        region = timer.region
        for inputs, targets in timer.steps(batches):
            with region("forward"), torch.autocast(DEVICE, torch.bfloat16, enabled=bf16):
                loss = torch.nn.functional.cross_entropy(model(inputs), targets)
            with region("backward"):
                loss.backward()
            with region("optimizer"):
                optimizer.step()
                optimizer.zero_grad()

    return train


def slowdowns(turns: Mapping[str, list[Turn]], steps: int) -> Rows:
    """A turn's time over that of the untimed turn of the same round; the median, and its error."""
    rows = {}
    for name, own in turns.items():
        pairs = zip(own, turns["none"], strict=True)
        percents = [100 * (turn.wall_s / bare.wall_s - 1) for turn, bare in pairs]
        medians = [statistics.median(random.choices(percents, k=len(own))) for _ in range(500)]
        rows[name] = {
            "step, ms": statistics.median(turn.wall_s for turn in own) / steps * 1e3,
            "slowdown, %": statistics.median(percents),
            "standard error": statistics.stdev(medians),
            "rounds": len(own),
        }
    return rows


def bench_mlp(contenders: Contenders, length_s: float) -> Rows:
    steps = 128
    layers = [m for _ in range(8) for m in (torch.nn.Linear(512, 512), torch.nn.ReLU())]
    batch = torch.randn(256, 512, device=DEVICE), torch.randint(512, (256,), device=DEVICE)
    train = training(torch.nn.Sequential(*layers), [batch] * steps, bf16=False)
    timers = contenders("none", "null regions", "bare list", *OURS, *PEERS)
    return slowdowns(take_turns(timers, train, length_s), steps)


def bench_resnet(contenders: Contenders, length_s: float) -> Rows:
    import torchvision

    steps, inputs = 30, torch.randn(128, 3, 224, 224, device=DEVICE)
    batch = inputs, torch.randint(1000, (len(inputs),), device=DEVICE)
    train = training(torchvision.models.resnet50(), [batch] * steps, bf16=True)
    timers = contenders("none", "gpumond", "baseline", "synchronizing")
    return slowdowns(take_turns(timers, train, length_s / 2), steps)


BENCHES = {
    "host": bench_host,
    "disabled": bench_disabled,
    "empty": bench_empty,
    "mlp": bench_mlp,
    "resnet": bench_resnet,
}
WITHOUT_GPU = {"host", "disabled"}


def print_rows(title: str, rows: Rows) -> None:
    columns = list(next(iter(rows.values())))
    print(f"\n{title:<20}" + "".join(f"{column:>16}" for column in columns))
    for name, row in rows.items():
        print(f"  {name:<18}" + "".join(f"{row[column]:>16.2f}" for column in columns), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=BENCHES, default=list(BENCHES))
    parser.add_argument("--seconds", type=float, default=60, help="length of the longest part")
    parser.add_argument("--baseline", type=Path, help="a checkout whose timer takes turns too")
    parser.add_argument("--no-peers", action="store_true", help="leave more rounds to the others")
    options = parser.parse_args()
    has_gpu = torch.cuda.is_available()
    if not has_gpu and set(options.only) - WITHOUT_GPU:
        parser.exit(1, "All but --only host disabled needs a GPU and a CUDA build of torch.\n")
    with tempfile.TemporaryDirectory() as logdir:
        known = kinds(logdir, options.baseline)
        wanted = known.keys() - set(PEERS if options.no_peers else ())

        def contenders(*names: str) -> dict[str, Contender]:
            return {name: known[name]() for name in names if name in wanted}

        for name in filter(options.only.__contains__, BENCHES):
            if name not in WITHOUT_GPU:
                torch.ones(1, device=DEVICE)
            print_rows(name, BENCHES[name](contenders, options.seconds))
    gpu = torch.cuda.get_device_name() if has_gpu else "No GPU"
    print(f"\n{gpu}, torch {torch.__version__}, Python {platform.python_version()}")


if __name__ == "__main__":
    main()

"""What the timer costs on a real GPU, against three other ways to time a region.

    python scripts/bench_client.py [--only empty,disabled,mlp,resnet] [--scale 1] [--json FILE]

All timers take turns in one process, in a shuffled order. Ours logs to a temporary directory with
its default settings. Each turn is timed until the timer has read all its events.
"""

import argparse
import contextlib
import functools
import json
import os
import queue
import random
import statistics
import tempfile
import threading
import time

import torch

from gpumond.client import Timer


class Baseline:
    """Called with a label, it gives a region. Its steps time the wait for data, as ours do."""

    def steps(self, batches):
        batches = iter(batches)
        while True:
            with self("data"):
                batch = next(batches, None)
            if batch is None:
                return
            yield batch

    def finish(self):
        """Read whatever has not been read."""


class Untimed(Baseline):
    def __call__(self, label):
        return contextlib.nullcontext()

    def steps(self, batches):
        return batches


class Floor(Baseline):
    """The least that can work: two pooled events, read later in batches. No nesting, no memory."""

    BATCH = 512

    def __init__(self):
        self.stream = torch.cuda.current_stream()
        self.idle, self.pending, self.totals = [], [], {}

    def __call__(self, label):
        return FloorRegion(self, label)

    def finish(self):
        read = 0
        for label, start, end in self.pending:
            if not end.query():
                break
            self.totals[label] = self.totals.get(label, 0.0) + start.elapsed_time(end)
            self.idle += start, end
            read += 1
        del self.pending[:read]


class FloorRegion:
    __slots__ = ("label", "start", "timer")

    def __init__(self, timer, label):
        self.timer, self.label = timer, label

    def __enter__(self):
        timer = self.timer
        self.start = timer.idle.pop() if timer.idle else torch.cuda.Event(enable_timing=True)
        self.start.record(timer.stream)

    def __exit__(self, *_):
        timer = self.timer
        end = timer.idle.pop() if timer.idle else torch.cuda.Event(enable_timing=True)
        end.record(timer.stream)
        timer.pending.append((self.label, self.start, end))
        if len(timer.pending) % timer.BATCH == 0:
            timer.finish()


def new_recorded_event():
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


class Worker(Baseline):
    """New events for each region, and a thread that waits on them. No memory."""

    def __init__(self):
        self.queue, self.totals = queue.Queue(), {}
        threading.Thread(target=self.work, daemon=True).start()

    @contextlib.contextmanager
    def __call__(self, label):
        start = new_recorded_event()
        yield
        self.queue.put((label, start, new_recorded_event()))

    def work(self):
        while True:
            label, start, end = self.queue.get()
            end.synchronize()
            self.totals[label] = self.totals.get(label, 0.0) + start.elapsed_time(end)
            self.queue.task_done()

    def finish(self):
        self.queue.join()


class Synchronizing(Baseline):
    """The usual hand-written timer: synchronize and read the clock, at both ends. No memory."""

    def __init__(self):
        self.totals = {}

    @contextlib.contextmanager
    def __call__(self, label):
        torch.cuda.synchronize()
        began = time.perf_counter()
        yield
        torch.cuda.synchronize()
        self.totals[label] = self.totals.get(label, 0.0) + time.perf_counter() - began


class TraceML(Baseline):
    """TraceML's region, with its events resolved here. Its sampler and transport do not run."""

    def __init__(self):
        from traceml_ai.utils import timing

        self.region, self.events = timing.timed_region, []
        timing.record_step_time_event = self.keep

    def __call__(self, label):
        return self.region(label)

    def keep(self, event):
        self.events.append(event)
        if len(self.events) % Floor.BATCH == 0:
            self.finish()

    def finish(self):
        self.events = [event for event in self.events if not event.try_resolve()]


class Ours:
    def __init__(self, logdir, **settings):
        self.timer = Timer(logdir=logdir, **settings)
        self.steps = self.timer.steps

    def finish(self):
        self.timer._recorder.resolver.catch_up(60)


def contenders(logdir, *, with_budget=False):
    timers = {"none": Untimed(), "floor": Floor(), "gpumond": Ours(logdir), "worker": Worker()}
    if with_budget:
        timers["gpumond, budget=0.01"] = Ours(logdir, budget=0.01)
    timers["synchronizing"] = Synchronizing()
    with contextlib.suppress(ImportError):
        timers["TraceML"] = TraceML()
    return timers


def take_turns(timers, work, rounds, clock):
    """Each timer's seconds for `work`, once a round, after a round of warm-up."""
    seconds = {name: [] for name in timers}
    for _ in range(rounds + 1):
        for name in random.sample(list(timers), len(timers)):
            timer = timers[name]
            began = clock()
            work(getattr(timer, "timer", timer))
            torch.cuda.synchronize()
            timer.finish()
            seconds[name].append(clock() - began)
    for timer in timers.values():
        if isinstance(timer, Ours):
            timer.timer.close()
    return {name: times[1:] for name, times in seconds.items()}


def empty_regions(timer, count):
    for _ in range(count):
        with timer("empty"):
            pass


def bench_empty(logdir, scale):
    count = 20_000
    work = functools.partial(empty_regions, count=count)
    seconds = take_turns(contenders(logdir), work, round(7 * scale), time.process_time)
    costs = {name: statistics.median(times) / count * 1e6 for name, times in seconds.items()}
    del costs["none"]
    return {
        name: {"cpu_us": cost, "x_floor": cost / costs["floor"], "x_worker": cost / costs["worker"]}
        for name, cost in costs.items()
    }


def bench_disabled(logdir, scale):
    count, seconds = 200_000, {"nullcontext": [], "gpumond, disabled": []}
    for _ in range(round(15 * scale)):
        for name, timer in zip(
            seconds, (contextlib.nullcontext, Timer(enabled=False)), strict=True
        ):
            began = time.perf_counter()
            empty_regions(timer, count)
            seconds[name].append(time.perf_counter() - began)
    costs = {name: statistics.median(times) / count * 1e6 for name, times in seconds.items()}
    return {name: {"us": us, "x_empty": us / costs["nullcontext"]} for name, us in costs.items()}


def slowdowns(timers, model, batch, steps, rounds, autocast):
    """A turn's time over that of the untimed turn of the same round; the median, and its error."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

    def train(timer):
        for inputs, targets in timer.steps([batch] * steps):
            with timer("forward"), autocast():
                loss = torch.nn.functional.cross_entropy(model(inputs), targets)
            with timer("backward"):
                loss.backward()
            with timer("optimizer"):
                optimizer.step()
                optimizer.zero_grad()

    seconds = take_turns(timers, train, rounds, time.perf_counter)
    rows = {}
    for name, times in seconds.items():
        percents = [
            100 * (own / none - 1) for own, none in zip(times, seconds["none"], strict=True)
        ]
        medians = [statistics.median(random.choices(percents, k=rounds)) for _ in range(500)]
        rows[name] = {
            "step_ms": statistics.median(times) / steps * 1e3,
            "slowdown_percent": statistics.median(percents),
            "standard_error": statistics.stdev(medians),
        }
    return rows


def bench_mlp(logdir, scale):
    layers = [m for _ in range(12) for m in (torch.nn.Linear(512, 512), torch.nn.ReLU())]
    batch = torch.randn(256, 512, device="cuda"), torch.randint(512, (256,), device="cuda")
    timers, model = contenders(logdir, with_budget=True), torch.nn.Sequential(*layers).cuda()
    return slowdowns(timers, model, batch, 100, round(30 * scale), contextlib.nullcontext)


def bench_resnet(logdir, scale):
    import torchvision

    timers = {k: v for k, v in contenders(logdir).items() if k not in ("floor", "TraceML")}
    batch = torch.randn(128, 3, 224, 224, device="cuda"), torch.randint(1000, (128,), device="cuda")
    autocast = functools.partial(torch.autocast, "cuda", torch.bfloat16)
    model = torchvision.models.resnet50().cuda()
    return slowdowns(timers, model, batch, 15, round(8 * scale), autocast)


BENCHES = {
    "empty": bench_empty,
    "disabled": bench_disabled,
    "mlp": bench_mlp,
    "resnet": bench_resnet,
}


def print_rows(title, rows):
    columns = list(next(iter(rows.values())))
    print(f"\n{title:<24}" + "".join(f"{column:>18}" for column in columns))
    for name, row in rows.items():
        print(f"  {name:<22}" + "".join(f"{row[column]:>18.2f}" for column in columns), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default=",".join(BENCHES), help="which benchmarks to run")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the rounds")
    parser.add_argument("--json", help="also write the figures to this file")
    options = parser.parse_args()
    names = options.only.split(",")
    if not set(names) <= BENCHES.keys() or options.scale < 0.25:
        parser.error(f"--only takes {', '.join(BENCHES)}, and --scale is 0.25 or more")
    results = {"gpu": "no GPU", "torch": torch.__version__}
    if torch.cuda.is_available():
        torch.ones(1, device="cuda")
        results["gpu"] = torch.cuda.get_device_name()
    elif names != ["disabled"]:
        parser.exit(1, "All but --only disabled needs an NVIDIA GPU and a CUDA build of torch.\n")
    print(f"{results['gpu']}, torch {results['torch']}, {os.cpu_count()} CPUs")
    with tempfile.TemporaryDirectory() as logdir:
        for name in names:
            results[name] = BENCHES[name](logdir, options.scale)
            print_rows(name, results[name])
    if options.json:
        with open(options.json, "w") as file:
            json.dump(results, file, indent=2)


if __name__ == "__main__":
    main()

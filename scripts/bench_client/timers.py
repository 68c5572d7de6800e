"""The timers that take turns: ours, and the other ways to time a region."""

import contextlib
import ctypes
import importlib.util
import queue
import shutil
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch

from gpumond.client import Timer
from gpumond.client.cuda.api import find_cuda
from gpumond.client.cuda.streams import Streams

BATCH = 512
BUDGET = 0.01


class Contender:
    """Times nothing. Its subclasses' steps time the wait for data, as ours do."""

    def __init__(self) -> None:
        self.totals: dict[str, float] = defaultdict(float)

    def region(self, label: str) -> AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def steps(self, batches: Iterable[Any]) -> Iterable[Any]:
        batches = iter(batches)
        while True:
            with self.region("data"):
                batch = next(batches, None)
            if batch is None:
                return
            yield batch

    def finish(self) -> None:
        """Read whatever has not been read."""

    def close(self) -> None:
        """Only ours has a log to end."""


class Untimed(Contender):
    def steps(self, batches: Iterable[Any]) -> Iterable[Any]:
        return batches


class TorchEvents(Contender):
    """Two pooled events through torch's calls, read later in batches. No nesting, no memory."""

    def __init__(self) -> None:
        super().__init__()
        self.stream = torch.cuda.current_stream()
        self.idle: list[torch.cuda.Event] = []
        self.pending: list[tuple[str, torch.cuda.Event, torch.cuda.Event]] = []

    def region(self, label: str) -> "TorchRegion":
        return TorchRegion(self, label)

    def finish(self) -> None:
        read = 0
        for label, start, end in self.pending:
            if not end.query():
                break
            self.totals[label] += start.elapsed_time(end)
            self.idle += start, end
            read += 1
        del self.pending[:read]


class TorchRegion:
    __slots__ = ("label", "start", "timer")

    def __init__(self, timer: TorchEvents, label: str) -> None:
        self.timer, self.label = timer, label

    def __enter__(self) -> None:
        timer = self.timer
        self.start = timer.idle.pop() if timer.idle else torch.cuda.Event(enable_timing=True)
        self.start.record(timer.stream)

    def __exit__(self, *_: object) -> None:
        timer = self.timer
        end = timer.idle.pop() if timer.idle else torch.cuda.Event(enable_timing=True)
        end.record(timer.stream)
        timer.pending.append((self.label, self.start, end))
        if len(timer.pending) % BATCH == 0:
            timer.finish()


def new_recorded_event() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


class Worker(Contender):
    """New events for each region, and a thread that waits on them. No memory."""

    def __init__(self) -> None:
        super().__init__()
        self.queue: queue.Queue[tuple[str, torch.cuda.Event, torch.cuda.Event]] = queue.Queue()
        threading.Thread(target=self.work, daemon=True).start()

    @contextlib.contextmanager
    def region(self, label: str) -> Iterator[None]:
        start = new_recorded_event()
        yield
        self.queue.put((label, start, new_recorded_event()))

    def work(self) -> None:
        while True:
            label, start, end = self.queue.get()
            end.synchronize()
            self.totals[label] += start.elapsed_time(end)
            self.queue.task_done()

    def finish(self) -> None:
        self.queue.join()


class Synchronizing(Contender):
    """The usual hand-written timer: synchronize and read the clock, at both ends. No memory."""

    @contextlib.contextmanager
    def region(self, label: str) -> Iterator[None]:
        torch.cuda.synchronize()
        began = time.perf_counter()
        yield
        torch.cuda.synchronize()
        self.totals[label] += time.perf_counter() - began


class TraceML(Contender):
    """TraceML's region, with its events resolved here. Its sampler and transport do not run."""

    def __init__(self) -> None:
        from traceml_ai.utils import timing

        self.region = timing.timed_region
        self.events: list[Any] = []
        timing.record_step_time_event = self.keep

    def keep(self, event: Any) -> None:
        self.events.append(event)
        if len(self.events) % BATCH == 0:
            self.finish()

    def finish(self) -> None:
        self.events = [event for event in self.events if not event.try_resolve()]


class BareList(Contender):
    """The least that the driver allows: a list of pooled events, read later in batches."""

    def __init__(self) -> None:
        super().__init__()
        self.stream = Streams().find(find_cuda())
        self.marks: list[Any] = []

    def region(self, label: str) -> "BareList":
        self.label = label
        return self

    def __enter__(self) -> None:
        self.marks += self.label, time.perf_counter(), self.stream.record()

    def __exit__(self, *_: object) -> None:
        self.marks += self.label, time.perf_counter(), self.stream.record()
        if len(self.marks) % (6 * BATCH) == 0:
            self.finish()

    def finish(self) -> None:
        device, marks, read = self.stream.device, self.marks, 0
        elapsed_time, elapsed = device.api.driver.elapsed_time, ctypes.c_float()
        pointer = ctypes.byref(elapsed)
        for label, start, end in zip(marks[::6], marks[2::6], marks[5::6], strict=True):
            if elapsed_time(pointer, start, end):
                break
            self.totals[label] += elapsed.value
            device.free_events += start, end
            read += 6
        del marks[:read]


class Ours(Contender):
    def __init__(self, timer: Any) -> None:
        self.region, self.steps, self.close = timer, timer.steps, timer.close
        self.finish = timer.summary


def timer_of(checkout: Path, copy: Path) -> Any:
    """The Timer class of another checkout. Its package is copied to a name of its own."""
    shutil.copytree(checkout / "gpumond", copy / "gpumond_baseline")
    for path in copy.rglob("*.py"):
        path.write_text(path.read_text().replace("from gpumond.", "from gpumond_baseline."))
    sys.path.append(str(copy))
    return importlib.import_module("gpumond_baseline.client").Timer


def kinds(logdir: str, baseline: Path | None) -> dict[str, Callable[[], Contender]]:
    """Stack samples are off: they would fall into the others' turns. bench_run.py measures them."""
    made: dict[str, Callable[[], Contender]] = {
        "none": Untimed,
        "null regions": Contender,
        "bare list": BareList,
        "torch events": TorchEvents,
        "worker": Worker,
        "synchronizing": Synchronizing,
        "gpumond": lambda: Ours(Timer(logdir=logdir, stacks=False)),
        "gpumond, budget": lambda: Ours(Timer(logdir=logdir, stacks=False, budget=BUDGET)),
    }
    if importlib.util.find_spec("traceml_ai"):
        made["TraceML"] = TraceML
    if baseline is not None:
        other = timer_of(baseline, Path(logdir, "baseline"))
        made["baseline"] = lambda: Ours(other(logdir=logdir))
        made["baseline, budget"] = lambda: Ours(other(logdir=logdir, budget=BUDGET))
    return made

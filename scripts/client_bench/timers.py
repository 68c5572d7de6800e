"""The timers that take turns: ours, and the other ways to time a region."""

import contextlib
import queue
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch

from gpumond.client import Timer

BATCH = 512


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


class Floor(Contender):
    """The least that can work: two pooled events, read later in batches. No nesting, no memory."""

    def __init__(self) -> None:
        super().__init__()
        self.stream = torch.cuda.current_stream()
        self.idle: list[torch.cuda.Event] = []
        self.pending: list[tuple[str, torch.cuda.Event, torch.cuda.Event]] = []

    def region(self, label: str) -> "FloorRegion":
        return FloorRegion(self, label)

    def finish(self) -> None:
        read = 0
        for label, start, end in self.pending:
            if not end.query():
                break
            self.totals[label] += start.elapsed_time(end)
            self.idle += start, end
            read += 1
        del self.pending[:read]


class FloorRegion:
    __slots__ = ("label", "start", "timer")

    def __init__(self, timer: Floor, label: str) -> None:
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


class Ours(Contender):
    def __init__(self, logdir: str, budget: float | None = None) -> None:
        timer = self.region = Timer(logdir=logdir, budget=budget)
        self.steps, self.close = timer.steps, timer.close

    def finish(self) -> None:
        self.region._recorder.resolver.catch_up(60)


def contenders(logdir: str, names: Iterable[str]) -> dict[str, Contender]:
    """TraceML is left out where it is not installed."""
    kinds: dict[str, Callable[[], Contender]] = {
        "none": Untimed,
        "floor": Floor,
        "gpumond": lambda: Ours(logdir),
        "budget=0.01": lambda: Ours(logdir, budget=0.01),
        "worker": Worker,
        "synchronizing": Synchronizing,
        "TraceML": TraceML,
    }
    made = {}
    for name in names:
        with contextlib.suppress(ImportError):
            made[name] = kinds[name]()
    return made

"""Opening and closing spans: the code that runs in the program's own threads, at every region."""

import contextvars
import sys
from collections.abc import Callable
from time import perf_counter
from typing import Any

from gpumond.client.gpus import Gpus, Lane
from gpumond.client.journal import Journal
from gpumond.client.ledger import Errand, Ledger
from gpumond.client.memory import MemoryProbe
from gpumond.client.notices import Notices
from gpumond.client.resolver import Resolver
from gpumond.client.series import Series
from gpumond.client.settings import Settings
from gpumond.client.spans import Span, innermost_open, open_chain
from gpumond.client.tree import Node, Tree
from gpumond.model.points import Ending

_OVERLAPS_CHECKED = 64  # with more open on a stream, the earlier ones have been flagged already


class Recorder:
    """It has no threads until the first span, and none after `stop` until the next."""

    def __init__(self, find_settings: Callable[[], Settings]) -> None:
        self.notices = Notices()
        self.tree = Tree(self.notices)
        self.gpus = Gpus()
        self.ledger = Ledger(Series(self.gpus, self.notices))
        self.current: contextvars.ContextVar[Span | None] = contextvars.ContextVar(
            "gpumond_span", default=None
        )
        self.step: int | None = None  # the latest training step to have begun
        self.opened = 0
        self.began = 0.0
        self.settings = Settings()
        self.resolver: Resolver | None = None
        self._find_settings = find_settings
        self._probe: MemoryProbe | None = None

    def start(self) -> Resolver:
        if sys.is_finalizing():  # a generator is being collected; starting a thread would hang
            return Resolver(self.ledger, self.gpus, self.notices)
        with self.ledger.lock:
            if self.resolver is not None:
                return self.resolver
            settings = Settings()
            with self.notices.isolating("find the log directory"):
                settings = self._find_settings()
            self.apply(settings)
            resolver = Resolver(self.ledger, self.gpus, self.notices)
            series, logdir = self.ledger.series, self.settings.logdir
            with self.notices.isolating("write logs"):
                series.journal = None
                if logdir is not None:
                    series.journal = Journal(logdir, self.settings)
            with self.notices.isolating("start a thread"):
                resolver.start()
                series.pauses.start()
            self.began = perf_counter()
            self.resolver = resolver
            return resolver

    def apply(self, settings: Settings) -> None:
        self.settings = settings
        self._probe = None if settings.memory == "off" else MemoryProbe(settings)

    def stop(self, ending: Ending) -> None:
        """Tell the threads to finish. It does not wait for them."""
        resolver, self.resolver = self.resolver, None
        if resolver is not None:
            resolver.stop(ending)

    def send(self, action: Callable[[Ledger], None]) -> None:
        """Have the ledger do this after it has taken the spans that have ended so far."""
        (self.resolver or self.start()).queue.append(Errand(action))

    def innermost(self) -> Span | None:
        span = self.current.get()
        return innermost_open(span) if span is not None and span.closed else span

    def enter(self, label: str | None, device: int | None = None, stream: Any = None) -> Span:
        """Open a region inside whatever is open in this thread or task."""
        parent = self.current.get()
        if parent is not None and parent.closed:
            parent = innermost_open(parent)
        if label is None:
            return self.open(self.tree.root, parent, 1, device, stream)
        outer, weight = (self.tree.root, 1) if parent is None else (parent.node, parent.weight)
        node = outer.children.get(label) or self.tree.child(outer, label)
        span = self.open(node, parent, weight, device, stream)
        self.current.set(span)
        return span

    def leave(self, span: Span, *, keep: bool = True) -> None:
        """Close a span that was made the current one, and a step that `step()` began in it."""
        if self.current.get() is span or self._end_steps_in(span):
            self.current.set(span.parent)  # regions that outlive it, in a generator, lose it
        self.close(span, keep=keep)

    def _end_steps_in(self, span: Span) -> bool:
        """False if `span` is not around the current one."""
        inner, steps = self.current.get(), []
        while inner is not None and inner is not span:
            steps += [inner] if inner.node.is_step else []
            inner = inner.parent
        for step in steps if inner is span else ():
            self.close(step)
        return inner is span

    def open(
        self,
        node: Node,
        parent: Span | None,
        weight: int = 1,
        device: int | None = None,
        stream: Any = None,
    ) -> Span:
        if self.resolver is None:
            self.start()
        self.opened += 1
        span = Span(node, parent, self.step, weight)
        if weight:
            try:
                lane = self.gpus.lane(device, stream)
                if lane is not None:
                    span.gpu = lane.gpu
                node.memory_in -= 1
                if node.memory_in <= 0 and self._probe is not None:
                    self._read_memory(span)
                if lane is not None:
                    span.start_event = lane.mark()
                if lane is not None and span.start_event is not None:
                    span.lane = lane
                    if node.label is not None:
                        if lane.open and lane.open[-1] is not parent:
                            _flag_overlap(span, lane)
                        lane.open.append(span)
            except Exception as error:  # noqa: BLE001 - no fault of ours reaches the program
                self.notices.failed("time the GPU", error)
        span.began = perf_counter()
        return span

    def close(self, span: Span, *, keep: bool = True) -> None:
        """With `keep=False` it is as if the span had never been opened."""
        ended = perf_counter()
        if span.closed:
            return
        span.closed = True
        span.owner = None
        span.ended = ended
        span.host_ms += (ended - span.began) * 1e3
        lane = span.lane
        if lane is not None:
            try:
                if span.node.label is not None:
                    if lane.open[-1] is not span:
                        span.overlapped = lane.open[-1].overlapped = True
                    lane.open.remove(span)
                if keep and span.weight:
                    span.end_event = lane.mark()
            except Exception as error:  # noqa: BLE001 - no fault of ours reaches the program
                self.notices.failed("time the GPU", error)
            if span.end_event is None:
                span.give_up_gpu_time()
        if span.memory_before is not None:
            self._read_memory(span)
        if span.parent is not None and span.parent.closed:
            span.parent = innermost_open(span.parent)  # or a chain of overlaps grows for ever
        for outer in span.interrupts:
            outer.host_ms -= span.host_ms
        if keep:
            resolver = self.resolver or self.start()
            if len(resolver.queue) < resolver.wake_at:
                resolver.queue.append(span)
            else:
                resolver.relieve(span)

    def abandon(self, span: Span) -> None:
        """Count a span whose true end was missed, and take no time from it."""
        span.weight = 0
        self.leave(span)

    def _read_memory(self, span: Span) -> None:
        try:
            if self._probe is not None and span.memory_before is None:
                self._probe.before(span)
            elif self._probe is not None and span.memory_before is not None:
                self._probe.after(span, span.memory_before)
        except Exception as error:  # noqa: BLE001 - some allocators keep no statistics
            span.node.memory_in = 1000
            self.notices.failed("read memory", error)


def _flag_overlap(span: Span, lane: Lane) -> None:
    """The stream's time counts for every region that is open on it, nested or not."""
    around = set(open_chain(span.parent))
    for other in lane.open[-_OVERLAPS_CHECKED:]:
        if other not in around and not other.closed:
            span.overlapped = other.overlapped = True

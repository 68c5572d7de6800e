"""Marking where regions start and end. This runs in the program's threads, at every region."""

import contextvars
from collections.abc import Iterator
from threading import get_ident
from typing import NamedTuple

from gpumond.client.cuda.api import CudaApi
from gpumond.client.cuda.clocks import SAME_EVENT
from gpumond.client.cuda.streams import Place, Stream, Streams
from gpumond.client.record.marks import End, Outcome, Start
from gpumond.client.record.memory import MemoryProbe
from gpumond.client.record.queue import MarkQueue
from gpumond.client.record.tree import Node, Tree
from gpumond.client.system import System
from gpumond.client.warnings import Warnings


class Position(NamedTuple):
    """Where a thread is."""

    step: int | None  # the training step in which it entered that region
    path: str  # of its innermost open region
    since: float


class Recorder:
    """Knows which regions are open, and how they nest in each thread or task."""

    def __init__(self, system: System, queue: MarkQueue, warnings: Warnings) -> None:
        self.clock = system.clock
        self.queue = queue
        self.tree = Tree(warnings)
        self.streams = Streams()
        self.memory_probe: MemoryProbe | None = None
        # The last region entered in this thread or task. It stays when that ends, to save a call.
        self.latest = contextvars.ContextVar[Start | None]("gpumond_region", default=None)
        self.open: dict[Start, object] = {}  # each with what is to end it, or a step's `StillRuns`
        self.step: int | None = None  # the latest training step to have begun
        self.regions_timed = 0
        self._system = system
        self._api: CudaApi | None = None
        self._warnings = warnings
        self._away_ms: dict[Start, float] = {}  # of open regions that a phase has interrupted

    def positions(self) -> dict[int, Position]:
        """By thread, for those that are in a region. Any thread may ask, and none is held up."""
        return {
            start.thread: Position(start.step, start.node.site.path, start.began)
            for start in list(self.open)
            if start.node.label is not None
        }

    def open_chain(self, start: Start | None) -> Iterator[Start]:
        """`start` and those around it, as far as they are still open, innermost first."""
        while start is not None:
            if start in self.open:
                yield start
            start = start.parent

    def innermost(self) -> Start | None:
        """The innermost region that is open in this thread or task."""
        start = self.latest.get()
        while start is not None and start not in self.open:
            start = start.parent
        return start

    def enter(
        self,
        label: str | None,
        owner: object = None,
        place: Place | None = None,
        just_marked: Stream | None = None,
    ) -> Start:
        """Begin a region in the innermost. Later ones nest in it, unless it has no label."""
        parent = self.latest.get()
        while parent is not None and parent not in self.open:
            parent = parent.parent
        if label is None:
            return self.begin(self.tree.root, parent, 1, owner, place)
        if parent is None:
            outer, weight = self.tree.root, 1
        else:
            outer, weight = parent.node, parent.weight
        node = outer.children.get(label) or self.tree.child(outer, label)
        start = self.begin(node, parent, weight, owner, place, just_marked)
        self.latest.set(start)
        return start

    def leave(self, start: Start, outcome: Outcome = None) -> End:
        """End a region that was entered, and a step that `step()` began in it."""
        is_innermost = self.latest.get() is start or self.innermost() is start
        if not is_innermost and self._end_steps_in(start):
            self.latest.set(start.parent)  # a generator's region may stay open inside it
        return self.end(start, outcome)

    def owned_by(self, owner: object, latest: Start) -> Start:
        """Which region `owner` is to end: it may have several open, by recursion or in threads."""
        for start in self.open_chain(self.latest.get()):
            if self.open.get(start) is owner:
                return start
        if latest in self.open:
            return latest
        return next((start for start, own in self.open.copy().items() if own is owner), latest)

    def begin(
        self,
        node: Node,
        parent: Start | None,
        weight: int = 1,
        owner: object = None,
        place: Place | None = None,
        just_marked: Stream | None = None,
    ) -> Start:
        """Mark a start. If its stream is `just_marked`, that stream's last event serves again."""
        start = Start()
        start.node = node
        start.parent = parent
        start.step = self.step
        start.occurrence = next(node.occurrences)
        start.thread = get_ident()
        start.weight = weight
        start.stream = start.memory = start.gpu = None
        start.interrupts = ()
        start.inner_ms = 0.0
        if weight:
            self.regions_timed += 1
            try:
                api = self._api = self._api or self._system.find_cuda()
                stream = None if api is None else self.streams.find(api, place)
                node.memory_countdown -= 1
                if node.memory_countdown <= 0 and self.memory_probe is not None:
                    start.memory = self.memory_probe.before(node, stream)
                if stream is not None and (self.queue.room > 0 or not self.queue.is_full):
                    stream.marks += start, SAME_EVENT if stream is just_marked else stream.record()
                    start.stream = stream
            except Exception as error:  # noqa: BLE001 - no fault of ours reaches the program
                self._warnings.failed("time the GPU", error)
        start.began = self.clock()
        self.open[start] = owner
        return start

    def interrupt(
        self,
        others: tuple[Start, ...],
        node: Node,
        parent: Start | None,
        owner: object = None,
        place: Place | None = None,
    ) -> Start:
        """Begin a region whose time the open `others` are to leave out, innermost first."""
        start = self.begin(node, parent, 1, owner, place)
        start.interrupts = others
        return start

    def end(self, start: Start, outcome: Outcome = None, ended: float | None = None) -> End:
        """Mark an end, unless the region has ended already."""
        if ended is None:
            ended = self.clock()
        host_ms, queue = (ended - start.began) * 1e3, self.queue
        if self.open.pop(start, start) is start:
            return start, ended, host_ms, "abandoned", None
        if self._away_ms:
            host_ms -= self._away_ms.pop(start, 0.0)
        if not start.weight and outcome is None and not start.node.is_step:
            if len(queue.marks) < queue.limit:
                queue.marks.append(start.node)
            else:
                queue.count_overflow(start.node)
            return start, ended, host_ms, None, None
        stream, event, memory = start.stream, None, None
        if stream is not None and (outcome is None or outcome == "raised"):
            try:
                event = stream.record()
            except Exception as error:  # noqa: BLE001 - no fault of ours reaches the program
                self._warnings.failed("time the GPU", error)
        if start.memory is not None and self.memory_probe is not None:
            memory = self.memory_probe.after(start, start.memory, ended)
        if start.parent is not None and start.parent not in self.open:
            # Or tasks that each outlive the one before would make a chain without end.
            start.parent = next(self.open_chain(start.parent), None)
        if start.interrupts:
            for outer in filter(self.open.__contains__, start.interrupts):
                self._away_ms[outer] = self._away_ms.get(outer, 0.0) + (ended - start.began) * 1e3
        end = start, ended, host_ms, outcome, memory
        if stream is not None:
            stream.marks += end, event
        queue.room -= 1
        if queue.room >= 0:
            queue.marks.append(end)
        else:
            queue.put_without_room(end, event is not None)
        return end

    def _end_steps_in(self, start: Start) -> bool:
        """False if `start` is not around the current region."""
        inner, steps = self.latest.get(), []
        while inner is not start:
            if inner is None:
                return False
            if inner.node.is_step:
                steps.append(inner)
            inner = inner.parent
        for step in steps:
            self.end(step)
        return True

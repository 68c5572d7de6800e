"""The queue that takes marks from the program's threads to our own."""

import threading
from collections import Counter
from collections.abc import Callable, Sequence

from gpumond.client.record.marks import End, Mark
from gpumond.client.record.tree import Node
from gpumond.client.system import System
from gpumond.client.warnings import Warnings


class MarkQueue:
    """Bounded even if our thread hangs in the driver: further regions are then only counted."""

    def __init__(
        self, system: System, warnings: Warnings, on_backlog: Callable[[bool], None]
    ) -> None:
        """`on_backlog` is told whether an event was just recorded, which no capture allows."""
        self.marks: list[Mark] = []
        self.room = 0  # regions that may end before `on_backlog` is called
        self.limit = system.max_queued
        self._warnings = warnings
        self._on_backlog = on_backlog
        self._overflow: Counter[Node] = Counter()
        self._overflow_lock = threading.RLock()

    @property
    def is_full(self) -> bool:
        return len(self.marks) >= self.limit

    def put_without_room(self, end: End, has_event: bool) -> None:
        if end[0].stream is None and self.is_full:
            self.count_overflow(end[0].node)
        else:
            self.marks.append(end)
            self._on_backlog(has_event)

    def put_counted(self, nodes: Sequence[Node]) -> None:
        """One pass through each, of which nothing else is known."""
        if self.is_full:
            for node in nodes:
                self.count_overflow(node)
        else:
            self.marks += nodes

    def count_overflow(self, node: Node) -> None:
        with self._overflow_lock:
            self._overflow[node] += 1
        message = f"{len(self.marks)} regions wait to be read. Further ones are only counted."
        self._warnings.begin("queue", message)

    def take(self) -> list[Mark]:
        taken = self.marks.copy()
        del self.marks[: len(taken)]
        return taken

    def take_overflow(self) -> Counter[Node]:
        with self._overflow_lock:
            overflow, self._overflow = self._overflow, Counter()
        return overflow

"""Timing Python's garbage collections."""

import contextlib
from collections.abc import Callable

from gpumond.client.record.queue import MarkQueue
from gpumond.client.system import System
from gpumond.model.points import Pauses


class GcWatch:
    """Marks each collection. It takes no lock: one can begin on any thread, at any allocation."""

    def __init__(self, system: System, queue: MarkQueue, is_training: Callable[[], bool]) -> None:
        self._system = system
        self._queue = queue
        self._is_training = is_training
        self._began: float | None = None

    def start(self) -> None:
        self._system.gc_callbacks.append(self._on_collection)

    def stop(self) -> None:
        with contextlib.suppress(ValueError):
            self._system.gc_callbacks.remove(self._on_collection)

    def _on_collection(self, stage: str, _: object) -> None:
        if stage == "start":
            self._began = self._system.clock()
        elif self._began is not None and not self._queue.is_full:
            ms = (self._system.clock() - self._began) * 1e3
            in_step_ms = ms if self._is_training() else 0.0
            self._queue.marks.append(Pauses(1, ms, ms, in_step_ms, in_step_ms))

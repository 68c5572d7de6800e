"""Timing Python's garbage collections."""

import contextlib

from gpumond.client.system import System
from gpumond.model.points import Pauses


class GcWatch:
    """Times collections. It takes no lock: one can begin on any thread, at any allocation."""

    def __init__(self, system: System) -> None:
        self._system = system
        self._began: float | None = None
        self._count, self._total_ms, self._max_ms = 0, 0.0, 0.0

    def start(self) -> None:
        self._system.gc_callbacks.append(self._on_collection)

    def stop(self) -> None:
        with contextlib.suppress(ValueError):
            self._system.gc_callbacks.remove(self._on_collection)

    def take(self) -> Pauses:
        """The pauses since the last call."""
        count, total_ms, max_ms = self._count, self._total_ms, self._max_ms
        self._count, self._total_ms, self._max_ms = 0, 0.0, 0.0
        return Pauses(count, total_ms, max_ms)

    def _on_collection(self, stage: str, _: object) -> None:
        if stage == "start":
            self._began = self._system.clock()
        elif self._began is not None:
            pause_ms = (self._system.clock() - self._began) * 1e3
            self._count += 1
            self._total_ms += pause_ms
            self._max_ms = max(self._max_ms, pause_ms)

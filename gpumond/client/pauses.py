"""Timing Python's garbage collections."""

import contextlib
import gc
from time import perf_counter

from gpumond.model.points import Pauses


class PauseWatch:
    """Takes no lock: a collection can begin on any thread, at any allocation."""

    def __init__(self) -> None:
        self._began: float | None = None
        self._count, self._total_ms, self._max_ms = 0, 0.0, 0.0

    def start(self) -> None:
        gc.callbacks.append(self._on_collection)

    def stop(self) -> None:
        with contextlib.suppress(ValueError):
            gc.callbacks.remove(self._on_collection)

    def take(self) -> Pauses:
        """The pauses since the last call."""
        count, total_ms, max_ms = self._count, self._total_ms, self._max_ms
        self._count, self._total_ms, self._max_ms = 0, 0.0, 0.0
        return Pauses(count, total_ms, max_ms)

    def _on_collection(self, stage: str, _: object) -> None:
        if stage == "start":
            self._began = perf_counter()
        elif self._began is not None:
            pause_ms = (perf_counter() - self._began) * 1e3
            self._count += 1
            self._total_ms += pause_ms
            self._max_ms = max(self._max_ms, pause_ms)

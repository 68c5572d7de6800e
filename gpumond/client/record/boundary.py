"""What is done between two training steps."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from gpumond.client.record.marks import End
from gpumond.client.warnings import Warnings

Action = Callable[[int], None]
"""Takes the number of the step that is ending, on the thread that ends it."""


@dataclass
class _Scheduled:
    name: str
    action: Action
    interval_s: float
    due_at: float = -math.inf


class StepBoundary:
    """The one place to act at a step's end. Until `due_at`, it costs the loop one comparison."""

    def __init__(self, warnings: Warnings) -> None:
        self.due_at = math.inf
        self._warnings = warnings
        self._scheduled: list[_Scheduled] = []
        self._afterwards: dict[str, Callable[[End], None]] = {}

    def add(self, name: str, action: Action, interval_s: float = 0.0) -> None:
        """Act at the next boundary, and then at most so often. `name` completes "Cannot ..."."""
        self._scheduled.append(_Scheduled(name, action, interval_s))
        self.due_at = -math.inf

    def after_next_step(self, name: str, action: Callable[[End], None]) -> None:
        """Act once, when that step has ended, which so bears none of the cost. From any thread."""
        self._afterwards[name] = action
        self.due_at = -math.inf

    def act_after(self, end: End) -> None:
        for name in list(self._afterwards):
            with self._warnings.isolating(name):
                self._afterwards.pop(name)(end)

    def act(self, step: int, now: float) -> None:
        for each in self._scheduled:
            if now >= each.due_at:
                each.due_at = now + each.interval_s
                with self._warnings.isolating(each.name):
                    each.action(step)
        self.due_at = min(each.due_at for each in self._scheduled)

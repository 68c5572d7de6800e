"""Where finished regions go: into the history and the window, with messages in their turn."""

import threading
from collections import deque
from collections.abc import Iterable

from gpumond.client.aggregate.finished import FinishedRegion
from gpumond.client.aggregate.points import PointMaker
from gpumond.client.record.marks import (
    Barrier,
    Counts,
    MemoryLevels,
    Message,
    Reset,
    Restart,
    StepsBegin,
)
from gpumond.client.record.tree import Node
from gpumond.model.points import Ending

HISTORY_LENGTH = 10_000
_BATCH = 1024  # regions that are summed at once


class Aggregator:
    """All results since the last reset. Hold `lock` to use it or its points."""

    def __init__(self, points: PointMaker) -> None:
        self.lock = threading.RLock()
        self.points = points
        self.history: deque[FinishedRegion] = deque(maxlen=HISTORY_LENGTH)
        self._counted_until: dict[str, float] = {}  # by phase

    def take(self, items: Iterable[FinishedRegion | Node | Message]) -> None:
        points, remember = self.points, self.history.append
        for item in items:
            if isinstance(item, Node):
                points.window.counted.append(item)
            elif isinstance(item, FinishedRegion):
                points.window.regions.append(item)
                if item.weight and item.outcome != "abandoned":
                    remember(item)
                if item.node.is_step:
                    phase = item.node.site.phase
                    self._counted_until[phase or ""] = item.ended
                    if phase is None:
                        points.training_step_ended(item)
            else:
                self._obey(item)
        if len(points.window.regions) + len(points.window.counted) >= _BATCH:
            points.window.totals()

    def end_log(self, ending: Ending) -> None:
        with self.lock:
            self.points.end_directory(ending)

    def _obey(self, message: Message) -> None:
        match message:
            case MemoryLevels():
                self.points.levels = message
            case Counts(phase, counts, since, now):
                # They took the time since the last count or step.
                since = max(since, self._counted_until.get(phase, since))
                self.points.window.add_counts(phase, max(now - since, 0.0), counts)
                self._counted_until[phase] = now
            case StepsBegin(step):
                self.points.steps_begin(step)
            case Restart():
                self.points.restart(keep_totals=True)
            case Reset():
                self.points.restart(keep_totals=False)
                self.history.clear()
            case Barrier(reached):
                reached.set()

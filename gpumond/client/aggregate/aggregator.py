"""Where marks go: as finished regions into the history and the window, with messages in turn."""

import threading
from collections import deque

from gpumond.client.aggregate.finished import FinishedRegion, Finisher
from gpumond.client.aggregate.points import PointMaker
from gpumond.client.record.marks import (
    Capturing,
    Counts,
    Mark,
    MemoryLevels,
    NewSource,
    Restart,
    Sample,
    SourceFile,
    StepCounts,
    StepsBegin,
)
from gpumond.client.record.tree import Node
from gpumond.model.points import Ending, Pauses
from gpumond.model.probes import Compile, Resources, Setup

HISTORY_LENGTH = 10_000
_BATCH = 4096  # regions that are summed at once


class Aggregator:
    """All results since the last reset. Hold `lock` to use it or its points."""

    def __init__(self, points: PointMaker) -> None:
        self.lock = threading.RLock()
        self.points = points
        self.history: deque[FinishedRegion] = deque(maxlen=HISTORY_LENGTH)
        self._finisher = Finisher()
        self._counted_in_steps: set[str] = set()  # names
        self._counted_until: dict[str, float] = {}  # by phase

    def take(self, marks: deque[Mark]) -> None:
        """Take marks from the left, up to the first that waits for the GPU."""
        points, finish, remember = self.points, self._finisher.finish, self.history.append
        while marks:
            mark = marks.popleft()
            if type(mark) is Node:
                points.window.counted.append(mark)
            elif isinstance(mark, tuple):
                start, ended, _, outcome, _ = mark
                if start.stream is not None and start.gpu is None:
                    marks.appendleft(mark)
                    break
                region, node = finish(mark), start.node
                if outcome == "cancelled" or node.label is None:
                    if region.counts:  # in the fetch that ended a loop
                        points.window.add_counts(node.site.phase or "", 0.0, region.counts)
                    continue
                points.window.regions.append(region)
                is_captured = points.is_capturing and node.site.in_training_step
                if start.weight and outcome != "abandoned" and not is_captured:
                    remember(region)
                if node.is_step:
                    phase = node.site.phase
                    self._counted_until[phase or ""] = ended
                    if phase is None:
                        points.training_step_ended(region)
            else:
                self.obey(mark)
        if len(points.window.regions) + len(points.window.counted) >= _BATCH:
            points.window.totals()

    def end_log(self, ending: Ending) -> None:
        with self.lock:
            self.points.end_directory(ending)

    def obey(self, message: Mark) -> None:
        match message:
            case StepCounts():
                self._finisher.add_counts(message)
                self._counted_in_steps.update(message.counts)
            case MemoryLevels():
                self.points.levels = message
            case Counts(phase, counts, since, now):
                # They took the time since the last count or step, unless that did other work.
                since = max(since, self._counted_until.get(phase, since))
                if (
                    not phase
                    and self._counted_in_steps
                    and self._counted_in_steps.isdisjoint(counts)
                ):
                    since = now
                self.points.window.add_counts(phase, max(now - since, 0.0), counts)
                self._counted_until[phase] = now
            case Pauses():
                self.points.pauses += message
            case StepsBegin(step):
                self.points.steps_begin(step)
            case Restart(keep_results):
                self.points.restart(keep_totals=keep_results)
                if not keep_results:
                    self.history.clear()
            case NewSource(source):
                self.points.change_source(source)
            case Capturing(is_on):
                self.points.write()
                self.points.is_capturing = is_on
            case threading.Event():
                message.set()
            case Sample(may_be_in_step=True) if self.points.is_capturing:
                pass
            case Sample() | SourceFile() | Setup() | Compile() | Resources():
                self.points.probes.add(message)

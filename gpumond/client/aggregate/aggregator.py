"""Where marks go: as finished regions into the history and the window, with messages in turn."""

import threading
from collections import deque

from gpumond.client.aggregate.points import PointMaker
from gpumond.client.record.marks import (
    Capturing,
    Counts,
    End,
    Mark,
    MemoryLevels,
    NewSource,
    Outcome,
    Restart,
    Sample,
    SourceFile,
    Start,
    StepCounts,
    StepsBegin,
)
from gpumond.client.record.tree import Node
from gpumond.model.points import Ending, Pauses
from gpumond.model.probes import Compile, Resources, Setup

HISTORY_LENGTH = 10_000


class Aggregator:
    """All results since the last reset. Hold `lock` to use it or its points."""

    def __init__(self, points: PointMaker) -> None:
        self.lock = threading.RLock()
        self.points = points
        self.history: deque[End] = deque(maxlen=HISTORY_LENGTH)
        self._inner_share = 0.0  # of the latest timed step, in the regions inside it
        self._counts: dict[Start, dict[str, float]] = {}  # of steps yet to be finished
        self._counted_in_steps: set[str] = set()  # names
        self._counted_until: dict[str, float] = {}  # by phase

    def take(self, marks: deque[Mark]) -> None:
        """Take marks from the left, up to the first that waits for the GPU."""
        points, history = self.points, self.history
        while marks:
            mark = marks.popleft()
            if type(mark) is tuple:
                start, ended, host_ms, outcome, memory = mark
                node, stream, weight = start.node, start.stream, start.weight
                if stream is not None and start.gpu is None:
                    marks.appendleft(mark)
                    break
                if node.is_step:
                    self._finish_step(start, host_ms, outcome)
                if node.label is None or outcome == "cancelled":
                    continue
                figures = start.began, ended, host_ms, start.inner_ms, memory, start.gpu
                points.window.batches[node, stream, weight, outcome].extend(figures)
                if outcome != "abandoned":
                    around = start.interrupts[-1].parent if start.interrupts else start.parent
                    if around is not None:
                        around.inner_ms += host_ms
                    if weight and not (points.is_capturing and node.site.in_training_step):
                        history.append(mark)
                if node.is_step:
                    phase = node.site.phase
                    self._counted_until[phase or ""] = ended
                    if phase is None:
                        points.training_step_ended(mark)
            elif type(mark) is Node:
                points.window.counted.append(mark)
            else:
                self.obey(mark)
        points.window.sum_if_large()

    def _finish_step(self, step: Start, host_ms: float, outcome: Outcome) -> None:
        """Take in what it counted, and estimate its inner time if it was not timed."""
        phase = step.node.site.phase
        if step in self._counts:
            self.points.window.add_counts(phase or "", 0.0, self._counts.pop(step))
        if not step.weight:  # taken to be divided like the last step that was timed
            step.inner_ms = host_ms * self._inner_share
        elif step.inner_ms and host_ms > 0 and phase is None and outcome != "cancelled":
            self._inner_share = step.inner_ms / host_ms

    def end_log(self, ending: Ending) -> None:
        with self.lock:
            self.points.end_directory(ending)

    def obey(self, message: Mark) -> None:
        match message:
            case StepCounts(step, counts):
                totals = self._counts.setdefault(step, {})
                for name, amount in counts.items():
                    totals[name] = totals.get(name, 0) + amount
                self._counted_in_steps.update(counts)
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
            case StepsBegin(number):
                self.points.steps_begin(number)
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

"""Steps, phases and counts."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeVar

from gpumond.client.record.boundary import StepBoundary
from gpumond.client.record.budget import Budget
from gpumond.client.record.loops import Stack, StillRuns, is_in_loop, stack_here
from gpumond.client.record.marks import Counts, End, Outcome, Restart, Start, StepCounts, StepsBegin
from gpumond.client.record.recorder import Recorder
from gpumond.client.record.tree import Node
from gpumond.model.region_stats import DATA_LABEL, STEP_LABEL, Kind

T = TypeVar("T")

_STEP_KEY = "step", STEP_LABEL


class Stepper:
    """Begins and ends steps and phases, and numbers the training steps."""

    def __init__(self, recorder: Recorder, boundary: StepBoundary) -> None:
        self.training_step: Start | None = None  # the latest to have begun, open or not
        self.steps_begun = 0  # in phases too
        self.budget: Budget | None = None
        self._recorder = recorder
        self._boundary = boundary
        self._send = recorder.queue.marks.append
        self._previous: int | None = None  # the number before that step's
        self._is_first_of_log = True
        self._log_began = 0.0

    def begin_log(self) -> None:
        """The next training step is the first of a new log directory."""
        self._is_first_of_log = True
        self._log_began = self._recorder.clock()

    def open_step(self) -> Start | None:
        """The step that is open in this thread or task, and in its present phase."""
        scope = self._scope()
        return scope if scope is not None and scope.node.is_step else None

    def is_training(self) -> bool:
        """Whether a training step is open in any thread, and no phase has interrupted it."""
        step, opened = self.training_step, list(self._recorder.open)
        return step in opened and not any(
            s.node.site.phase and step in s.interrupts for s in opened
        )

    def begin_step(self, number: int | None = None, still_runs: StillRuns | None = None) -> Start:
        """End the open step and begin step `number`, or the next. If that is open, it goes on."""
        step, end = self.open_step(), None
        if step is not None:
            if number is not None and number == step.step and step.node.site.phase is None:
                return step
            end = self.end_step(step)
        parent = self._recorder.innermost()
        node = self._child(parent, STEP_LABEL, "step")
        return self._begin_step(node, parent, number, end, still_runs)

    def end_step(self, step: Start, outcome: Outcome = None) -> End:
        recorder = self._recorder
        now = recorder.clock()
        if now >= self._boundary.due_at and step.node.site.phase is None and step in recorder.open:
            self._boundary.act(step.step or 0, now)
            end = recorder.leave(step, outcome)
            self._boundary.act_after(end)
            return end
        return recorder.leave(step, outcome)

    def end_stray_step(self) -> None:
        """End a training step that another thread or task began with `step()`."""
        if self.training_step is not None and self._scope() is None:
            self.end_step(self.training_step)

    def cancel_step(self, step: Start) -> None:
        """Take back a step that was begun for a batch that never came."""
        if step is self.training_step and step in self._recorder.open:
            self._recorder.step = self._previous
        self._recorder.leave(step, "cancelled")

    def abandon_step(self) -> None:
        """Count a step that a loop left open, and whatever is open in it."""
        recorder, step = self._recorder, self.open_step()
        if step is None:
            return
        for start in list(recorder.open_chain(recorder.latest.get())):
            recorder.leave(start, "abandoned")
            if start is step:
                break

    def begin_phase(self, label: str, owner: object = None) -> Start:
        """A phase hangs beside the step that it interrupts, and takes its time out of it."""
        recorder = self._recorder
        chain = list(recorder.open_chain(recorder.latest.get()))
        interrupted = tuple(itertools.takewhile(lambda s: s.node.site.in_training_step, chain))
        outside = next(iter(chain[len(interrupted) :]), None)
        node = self._child(outside, label, "phase")
        phase = recorder.interrupt(interrupted, node, recorder.innermost(), owner)
        recorder.latest.set(phase)
        return phase

    def count(self, counts: Mapping[str, float]) -> None:
        scope = self._scope()
        if scope is None and self.training_step in self._recorder.open:
            scope = self.training_step  # another thread's
        if scope is None:
            self._send(Counts("", counts, self._log_began, self._recorder.clock()))
        elif scope.node.is_step:
            self.count_in(scope, counts)
        else:
            self._send(Counts(scope.node.site.path, counts, scope.began, self._recorder.clock()))

    def count_in(self, step: Start, counts: Mapping[str, float]) -> None:
        self._send(StepCounts(step, counts))

    def iterate(self, iterable: Iterable[T], first: int | None, accumulate: int) -> Iterator[T]:
        """Within a step of a loop that is running, it makes no steps, and only times its waits."""
        left_open = None if self._is_in_running_loop() else self.open_step()
        return self._iterate(iterable, first, accumulate, stack_here(), left_open)

    def _iterate(
        self,
        iterable: Iterable[T],
        first: int | None,
        accumulate: int,
        made: Stack,
        left_open: Start | None,
    ) -> Iterator[T]:
        recorder, step = self._recorder, None
        still_runs, is_first_step = functools.partial(is_in_loop, stack_here(), made), True
        if first is not None or left_open in recorder.open or not self._is_in_running_loop():
            self.abandon_step()
            step = self.begin_step(first, still_runs)
        batches: Iterator[T] | None = None
        taken = 0  # in this step
        try:
            while True:
                just_marked = None if taken or step is None else step.stream
                wait = recorder.enter(DATA_LABEL, None, None, just_marked)
                try:
                    if batches is None:
                        batches = iter(iterable)  # starting the workers is part of the wait
                    batch = [next(batches)]
                except StopIteration:
                    recorder.leave(wait, "cancelled")
                    if step is not None and not taken:
                        self.cancel_step(step)
                    return
                except BaseException:
                    recorder.leave(wait, "raised")
                    if step is not None:
                        self.end_step(step, "raised")
                    raise
                recorder.leave(wait)
                yield batch.pop()  # so that only the loop holds the batch, and can free it
                taken += 1
                if step is not None and (taken == accumulate or step not in recorder.open):
                    if is_first_step:  # which may have been fetched ahead of the loop
                        still_runs = functools.partial(is_in_loop, stack_here(), made)
                        is_first_step = False
                    step, taken = self.next_step(step, still_runs), 0
        finally:
            if step is not None and step in recorder.open:
                self.end_step(step)

    def _is_in_running_loop(self) -> bool:
        step = self.open_step()
        still_runs = None if step is None else self._recorder.open.get(step)
        return callable(still_runs) and still_runs()

    def next_step(self, step: Start, still_runs: StillRuns | None = None) -> Start:
        """`begin_step()`, without its searches where a loop has left all as it was."""
        recorder, parent = self._recorder, step.parent
        outer = recorder.tree.root if parent is None else parent.node
        now = recorder.clock()
        if (
            (now < self._boundary.due_at or step.node.site.phase is not None)
            and recorder.innermost() is step
            and (parent is None or parent in recorder.open)
            and outer.children.get(_STEP_KEY) is step.node
        ):
            end = recorder.end(step, None, now)
            return self._begin_step(step.node, parent, None, end, still_runs)
        return self.begin_step(None, still_runs)

    def next_step_at(self, step: Start, ended: float, outcome: Outcome = None) -> Start:
        """For a step that was only counted, and that ended a while ago."""
        end = self._recorder.end(step, outcome, ended)
        return self._begin_step(step.node, step.parent, None, end, None)

    def _begin_step(
        self,
        node: Node,
        parent: Start | None,
        number: int | None,
        last_end: End | None,
        still_runs: StillRuns | None,
    ) -> Start:
        recorder, weight = self._recorder, 1
        self.steps_begun += 1
        is_training = node.site.phase is None
        if is_training:
            number = self._take_number(number)
            if self.budget is not None:
                weight = self.budget.weight(number)
        if last_end is None:
            step = recorder.begin(node, parent, weight, still_runs)
        else:
            step = recorder.begin(node, parent, weight, still_runs, None, last_end[0].stream)
            step.began = last_end[1]  # consecutive steps leave no gap, so rates are true
        if is_training:
            self.training_step = step
        recorder.latest.set(step)
        return step

    def _take_number(self, number: int | None) -> int:
        self._previous = self._recorder.step
        following = 0 if self._previous is None else self._previous + 1
        if number is None:
            number = following
        elif number < following:
            self._send(Restart(keep_results=True))
            self._is_first_of_log = True
        if self._is_first_of_log:
            self._is_first_of_log = False
            self._send(StepsBegin(number))
        self._recorder.step = number
        return number

    def _scope(self) -> Start | None:
        """The innermost open step or phase."""
        start, is_open = self._recorder.latest.get(), self._recorder.open
        while start is not None:
            if start.node.site.kind in ("step", "phase") and start in is_open:
                break
            start = start.parent
        return start

    def _child(self, outer: Start | None, label: str, kind: Kind) -> Node:
        tree = self._recorder.tree
        return tree.child(tree.root if outer is None else outer.node, label, kind)

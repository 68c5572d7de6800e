"""Steps, phases and counts."""

import itertools
import math
import random
from collections.abc import Iterable, Iterator, Mapping
from time import perf_counter
from typing import TypeVar

from gpumond.client.ledger import Ledger
from gpumond.client.memory import read_levels
from gpumond.client.recorder import Recorder
from gpumond.client.spans import Span, open_chain
from gpumond.client.tree import Node
from gpumond.model.region_stats import DATA_LABEL, STEP_LABEL, Kind

T = TypeVar("T")

_LEVELS_EVERY_S = 0.5
_STEP_KEY = "step", STEP_LABEL


class Budget:
    """Times one step, chosen at random, of each block of steps. It stands for the whole block."""

    _MAX_BLOCK = 1024
    _COST_IN_OPENINGS = 3  # closing a region and reading it cost about twice what opening does
    _SHARE_FOR_TIMING = 0.5  # merely counting the other steps' regions takes the rest

    def __init__(self) -> None:
        self._random = random.Random()
        self._block = self._left = self._chosen = 0
        self._steps = 0
        self._opening_s = 1.0
        self._block_began = (0.0, 0)  # the time, and the regions opened until then

    def next_weight(self, budget: float, regions_opened: int) -> int:
        if not self._left:
            self._left = self._block = self._next_block(budget, regions_opened)
            self._chosen = self._random.randrange(self._block)
        self._left -= 1
        self._steps += 1
        return self._block if self._left == self._chosen else 0

    def note_opening(self, cost_s: float) -> None:
        """It follows a cheaper opening at once and a dearer one slowly: some read memory."""
        self._opening_s = min(cost_s, self._opening_s * 1.1)

    def _next_block(self, budget: float, regions_opened: int) -> int:
        now = perf_counter()
        (began, opened), self._block_began = self._block_began, (now, regions_opened)
        cost_s = (regions_opened - opened) * self._opening_s * self._COST_IN_OPENINGS
        wanted = math.ceil(cost_s / max((now - began) * budget * self._SHARE_FOR_TIMING, 1e-9))
        # Small blocks at first, so that no step stands for much of a short run.
        return max(1, min(wanted, self._steps // 8, self._MAX_BLOCK))


class Stepper:
    def __init__(self, recorder: Recorder) -> None:
        self.training_step: Span | None = None  # the latest to have begun, open or not
        self._recorder = recorder
        self._budget = Budget()
        self._previous: int | None = None  # the step before the open one
        self._announced_to: object = None
        self._levels_due = 0.0

    def open_step(self) -> Span | None:
        """The step that is open in this thread or task, and in its present phase."""
        scope = self._scope()
        return scope if scope is not None and scope.node.is_step else None

    def _scope(self) -> Span | None:
        """The innermost open step or phase."""
        span = self._recorder.current.get()
        while span is not None and (span.closed or span.node.site.kind not in ("step", "phase")):
            span = span.parent
        return span

    def begin_step(self, number: int | None = None) -> Span:
        """End the open step and begin step `number`, or the next."""
        recorder, ended = self._recorder, self.open_step()
        if ended is not None:
            if number is not None and number == ended.step and ended.node.site.phase is None:
                return ended
            self.end_step(ended)
        if recorder.resolver is None:
            recorder.start()
        parent = recorder.innermost()
        return self._open_step(self._child(parent, STEP_LABEL, "step"), parent, number, ended)

    def _follow(self, step: Span) -> Span:
        """`begin_step()`, without its searches where a loop has left all as it was."""
        recorder, parent = self._recorder, step.parent
        outer = recorder.tree.root if parent is None else parent.node
        is_in_place = outer.children.get(_STEP_KEY) is step.node and not (parent and parent.closed)
        if step.closed or not is_in_place or recorder.current.get() is not step:
            return self.begin_step()
        self.end_step(step)
        return self._open_step(step.node, parent, None, step)

    def _open_step(
        self, node: Node, parent: Span | None, number: int | None, ended: Span | None
    ) -> Span:
        recorder = self._recorder
        if node.site.phase is not None:
            span = recorder.open(node, parent)
        else:
            self._advance(number)
            budget, opening = recorder.settings.budget, perf_counter()
            weight = 1 if budget is None else self._budget.next_weight(budget, recorder.opened)
            span = self.training_step = recorder.open(node, parent, weight)
            if weight and budget is not None:
                self._budget.note_opening(span.began - opening)
        if ended is not None:
            span.began = ended.ended  # consecutive steps leave no gap, so rates are true
        recorder.current.set(span)
        return span

    def end_stray_step(self) -> None:
        """End a training step that another thread or task began with `step()`."""
        if self.training_step is not None and self._scope() is None:
            self.end_step(self.training_step)

    def end_step(self, span: Span) -> None:
        recorder = self._recorder
        if span.closed:
            return
        if span.node.site.phase is None and perf_counter() > self._levels_due:
            self._levels_due = perf_counter() + _LEVELS_EVERY_S
            with recorder.notices.isolating("read memory"):
                levels = read_levels(recorder.gpus, span.step)
                recorder.send(lambda ledger: setattr(ledger.series, "levels", levels))
        recorder.leave(span)

    def cancel_step(self, span: Span) -> None:
        """Take back a step that was begun for a batch that never came."""
        if span is self.training_step and not span.closed:
            self._recorder.step = self._previous
        self._recorder.leave(span, keep=False)

    def abandon_step(self) -> None:
        """Count a step that a loop left open, and whatever is open in it."""
        step = self.open_step()
        for span in list(open_chain(self._recorder.current.get())) if step else ():
            self._recorder.abandon(span)
            if span is step:
                break

    def begin_phase(self, label: str) -> Span:
        """A phase hangs beside the step that it interrupts, and takes its time out of it."""
        recorder = self._recorder
        chain = list(open_chain(recorder.current.get()))
        interrupted = tuple(itertools.takewhile(lambda s: s.node.site.in_training_step, chain))
        outside = next(iter(chain[len(interrupted) :]), None)
        span = recorder.open(self._child(outside, label, "phase"), recorder.innermost())
        span.interrupts = interrupted
        recorder.current.set(span)
        return span

    def count(self, counts: Mapping[str, float]) -> None:
        recorder, scope = self._recorder, self._scope()
        if recorder.resolver is None:
            recorder.start()
        if scope is None and self.training_step is not None and not self.training_step.closed:
            scope = self.training_step  # another thread's
        if scope is not None and scope.node.is_step:
            totals = scope.counts = scope.counts or {}
            for name, amount in counts.items():
                totals[name] = totals.get(name, 0) + amount
            return
        phase, since = (scope.node.site.path, scope.began) if scope else ("", recorder.began)
        now = perf_counter()
        recorder.send(lambda ledger: ledger.count(phase, counts, now, since))

    def announce(self) -> None:
        """Have the next step tell the ledger, as the first does."""
        self._announced_to = None

    def _child(self, outer: Span | None, label: str, kind: Kind) -> Node:
        tree = self._recorder.tree
        return tree.child(outer.node if outer else tree.root, label, kind)

    def _advance(self, number: int | None) -> None:
        recorder = self._recorder
        self._previous = previous = recorder.step
        following = 0 if previous is None else previous + 1
        step = recorder.step = following if number is None else number
        if step < following:
            recorder.send(Ledger.restart)
            self.announce()
        if self._announced_to is not recorder.resolver:
            self._announced_to = recorder.resolver
            recorder.send(lambda ledger: ledger.series.steps_begin(step))

    def iterate(self, iterable: Iterable[T], start: int | None, accumulate: int) -> Iterator[T]:
        recorder = self._recorder
        self.abandon_step()
        step = self.begin_step(start)
        batches: Iterator[T] | None = None
        taken = 0  # in this step
        try:
            while True:
                wait = recorder.enter(DATA_LABEL)
                try:
                    if batches is None:
                        batches = iter(iterable)  # starting the workers is part of the wait
                    batch = [next(batches)]
                except StopIteration:
                    recorder.leave(wait, keep=False)
                    if not taken:
                        self.cancel_step(step)
                    return
                except BaseException:
                    wait.raised = step.raised = True
                    raise
                finally:
                    recorder.leave(wait)
                yield batch.pop()  # so that only the loop holds the batch, and can free it
                taken += 1
                if taken == accumulate or step.closed:
                    step, taken = self._follow(step), 0
        finally:
            self.end_step(step)

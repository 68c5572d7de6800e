"""Timing a loop that we only hear of through callbacks, which do not always come in pairs."""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from threading import get_ident
from typing import Any, TypeVar, cast

from gpumond.client.cuda.torch_calls import is_tracing
from gpumond.client.record.marks import Start
from gpumond.client.session import Session
from gpumond.client.timer import Timer
from gpumond.model.region_stats import DATA_LABEL

F = TypeVar("F", bound=Callable[..., None])


@dataclass
class _Level:
    """What is open in training, or in one phase."""

    label: str | None = None
    phase: Start | None = None
    step: Start | None = None
    has_batch: bool = False
    is_complete: bool = False  # the step takes no further batch
    counts: Counter[str] = field(default_factory=Counter)
    section_label: str | None = None
    section: Start | None = None
    paused: Start | None = None  # a forward pass with a region of the program's open in it
    worker: int | None = None  # the thread that is in the program's code for a batch
    is_past_forward: bool = False  # of that code
    regions_before: int | None = None  # how many had been timed when the section began


def _harmless(method: F) -> F:
    """It does nothing under torch.compile, and no fault in it reaches the program."""

    @functools.wraps(method)
    def call(self: "Loop", *args: Any) -> None:
        if is_tracing() or (self.is_automatic and Session.program_times_itself):
            return
        try:
            method(self, *args)
        except Exception as error:  # noqa: BLE001
            self._timer.session.warnings.failed("follow the training loop", error)

    return cast(F, call)


class Loop:
    """A step is a row of sections, each ending where the next begins. Phases interrupt it."""

    def __init__(self, timer: Timer) -> None:
        self.has_unused_gradients = False  # no optimizer has run since the last backward pass
        self.is_automatic = False  # we gave the trainer its callback, and not the program
        self._timer = timer
        self._levels = [_Level()]  # training, then each open phase
        self._next_number = 0
        self._counted_by_program: dict[str | None, set[str]] = defaultdict(set)  # by phase

    def __reduce__(self) -> tuple[Any, ...]:
        return Loop, (self._timer,)

    @property
    def phase(self) -> str | None:
        return self._levels[-1].label

    @property
    def section(self) -> str | None:
        return self._levels[-1].section_label

    @property
    def is_working(self) -> bool:
        """Whether this thread is in the program's own code for a batch."""
        return self._levels[-1].worker == get_ident()

    @_harmless
    def begin(self) -> None:
        """Start training afresh, whatever an interrupted run has left open."""
        session = self._timer.session
        if not self.is_automatic:
            session.claim()
        self.abandon(None)
        session.stepper.abandon_step()
        session.note_going_on()
        session.counted_names.clear()
        self._counted_by_program.clear()
        self._next_number = 0
        self.has_unused_gradients = False

    @_harmless
    def await_batch(self, number: int = 0) -> None:
        """Begin a wait for data, in the open step or in the next: `number`, if that is later."""
        if not self.is_working:
            self._open_step(number)
        self.begin_section(DATA_LABEL)

    @_harmless
    def got_batch(self, number: int = 0) -> None:
        level = self._levels[-1]
        self._open_step(number)
        self.end_section(DATA_LABEL)
        level.has_batch = True
        if level.step is not None and level.label is None:
            self._next_number = (level.step.step or 0) + 1

    @_harmless
    def count(self, name: str, measure: Callable[[], float | None]) -> None:
        """Count for the open step, unless the program turns out to count `name` itself."""
        level = self._levels[-1]
        if level.step is not None and (amount := measure()) and amount > 0:
            level.counts[name] += amount  # type: ignore[assignment]

    @_harmless
    def complete_step(self) -> None:
        """The next batch begins another step. This one lasts until then."""
        self._levels[-1].is_complete = True

    @_harmless
    def end_step(self) -> None:
        """End the open step. If no batch came for it, it never was."""
        stepper, level = self._timer.session.stepper, self._levels[-1]
        self._wind_up_step()
        if level.step is not None and level.has_batch:
            stepper.end_step(level.step)
        elif level.step is not None:
            stepper.cancel_step(level.step)
        level.step = None

    @_harmless
    def forget_batch(self) -> None:
        """The framework has passed over the batch that came."""
        self._levels[-1].has_batch = False
        self._levels[-1].counts.clear()

    def end_step_if_complete(self) -> None:
        level = self._levels[-1]
        if level.is_complete or not level.has_batch:
            self.end_step()

    @_harmless
    def begin_work(self) -> None:
        """The program's code for a batch begins. It is `forward` wherever it is nothing else."""
        level = self._levels[-1]
        self.begin_section(None)
        level.worker, level.is_past_forward = get_ident(), False
        self.begin_section("forward")

    @_harmless
    def end_work(self, error: BaseException | None = None, following: str | None = None) -> None:
        """`following` is the section that the framework goes on to."""
        level = self._levels[-1]
        self._leave_section(following, error)
        if level.paused is not None:
            self._timer.session.leave(level.paused, error)
        level.worker = level.paused = None

    @_harmless
    def begin_section(self, label: str | None) -> None:
        session, level = self._timer.session, self._levels[-1]
        if label == level.section_label:
            return
        if self.section == "forward" and label is not None and self._open_within(level.section):
            level.paused, level.section = level.section, None
        self._leave_section(label)
        level.section_label = label
        if label in ("backward", "optimizer"):
            level.is_past_forward = True
            self.has_unused_gradients = label == "backward"
        if label is not None and level.step is not None and session.is_on():
            level.section = self._enter_section(label, level.step)

    def end_section(self, label: str) -> None:
        if self.section == label:
            self.begin_section("forward" if self.is_working else None)

    @_harmless
    def begin_phase(self, label: str) -> None:
        session = self._timer.session
        self._note_program_counts()
        start = session.stepper.begin_phase(label) if session.is_on() else None
        self._levels.append(_Level(label, start))

    @_harmless
    def end_phase(self, error: BaseException | None = None) -> None:
        """End the innermost phase."""
        if self.phase is None:
            return
        if error is None:
            self.end_step()
        self._leave_level(self._levels.pop(), error, is_timed=True)

    @_harmless
    def abandon(self, error: BaseException | None) -> None:
        """Count all that is open. Where an `error` is known to have ended it, time it too."""
        levels, self._levels = self._levels, [_Level()]
        for level in reversed(levels):
            self._leave_level(level, error, is_timed=error is not None)

    def _open_step(self, number: int) -> None:
        session, level = self._timer.session, self._levels[-1]
        if level.step is not None and not level.is_complete:
            return
        if not session.is_on():
            self.end_step()
            return
        self._wind_up_step()
        is_training = level.label is None
        level.step = session.stepper.begin_step(
            max(number, self._next_number) if is_training else None, lambda: self.is_working
        )
        level.has_batch = level.is_complete = False

    def _wind_up_step(self) -> None:
        session, level = self._timer.session, self._levels[-1]
        if level.section is not None and not level.has_batch:
            session.recorder.leave(level.section, "cancelled")
            level.section = None
        self.end_work()
        self._note_program_counts()
        theirs = self._counted_by_program[level.label]
        if counts := {name: n for name, n in level.counts.items() if name not in theirs}:
            session.stepper.count(counts)
        level.counts.clear()

    def _note_program_counts(self) -> None:
        names = self._timer.session.counted_names
        self._counted_by_program[self.phase].update(names)
        names.clear()

    def _open_within(self, start: Start | None) -> tuple[Start, ...]:
        """The program's regions that are open inside `start`, innermost first."""
        recorder = self._timer.session.recorder
        if start is None or (innermost := recorder.innermost()) is start:
            return ()
        chain = tuple(recorder.open_chain(innermost))
        return chain[: chain.index(start)] if start in chain else ()

    def _enter_section(self, label: str, step: Start) -> Start:
        """A forward pass cannot end before the regions in it. Other sections then interrupt it."""
        recorder, level = self._timer.session.recorder, self._levels[-1]
        if (paused := level.paused) is None:
            start = recorder.enter(label)
            level.regions_before = recorder.regions_timed
            return start
        if label == "forward":
            level.paused, level.regions_before = None, None
            return paused
        node = recorder.tree.child(step.node, label)
        return recorder.interrupt((*self._open_within(paused), paused), node, recorder.innermost())

    def _leave_section(self, following: str | None, error: BaseException | None = None) -> None:
        """What comes after a backward pass was a forward pass only if another backward follows."""
        session, level = self._timer.session, self._levels[-1]
        start, label = level.section, level.section_label
        level.section = level.section_label = None
        if start is None:
            return
        is_doubtful = label == "forward" and level.is_past_forward and following != "backward"
        if is_doubtful and error is None and level.regions_before == session.recorder.regions_timed:
            session.recorder.leave(start, "cancelled")
        else:
            session.leave(start, error)

    def _leave_level(self, level: _Level, error: BaseException | None, *, is_timed: bool) -> None:
        session = self._timer.session
        for start in filter(None, (level.section, level.paused, level.step, level.phase)):
            if is_timed:
                session.leave(start, error)
            else:
                session.recorder.leave(start, "abandoned")

"""Timing a loop that we only hear of through callbacks, which do not always come in pairs."""

from dataclasses import dataclass

from gpumond.client.record.marks import Start
from gpumond.client.timer import Timer
from gpumond.model.region_stats import DATA_LABEL


@dataclass
class _Level:
    """What is open in training, or in one phase."""

    phase: Start | None = None
    step: Start | None = None
    section: Start | None = None
    has_batch: bool = False


class Loop:
    """A step is a row of sections, each ending where the next begins. Phases interrupt it."""

    def __init__(self, timer: Timer) -> None:
        self._timer = timer
        self._levels = [_Level()]  # training, then each open phase

    @property
    def phase(self) -> str | None:
        start = self._levels[-1].phase
        return start.node.label if start else None

    @property
    def section(self) -> str | None:
        start = self._levels[-1].section
        return start.node.label if start and start in self._timer.session.recorder.open else None

    def is_within(self, step: int) -> bool:
        """Whether training step `step` has had a batch, and is open."""
        level = self._levels[0]
        return level.step is not None and level.step.step == step and level.has_batch

    def begin(self) -> None:
        """Start afresh, whatever an interrupted run has left open."""
        self.abandon(None)
        self._timer.session.stepper.abandon_step()

    def await_batch(self, step: int | None = None) -> None:
        """Begin step `step`, unless it is open already, and a wait for data."""
        session, level = self._timer.session, self._levels[-1]
        if session.is_on():
            self.begin_section(None)
            start = session.stepper.begin_step(step)
            if start is not level.step:
                level.step, level.has_batch = start, False
            self.begin_section(DATA_LABEL)

    def got_batch(self) -> None:
        self._levels[-1].has_batch = True
        self.begin_section(None)

    def begin_section(self, label: str | None) -> None:
        session, level = self._timer.session, self._levels[-1]
        if level.section is not None:
            session.recorder.leave(level.section)
            level.section = None
        if label is not None and session.is_on():
            level.section = session.recorder.enter(label)

    def end_section(self, label: str) -> None:
        if self.section == label:
            self.begin_section(None)

    def end_step(self) -> None:
        """End the open step. If no batch came for it, it never was."""
        session, level = self._timer.session, self._levels[-1]
        if level.section is not None:
            session.recorder.leave(level.section, None if level.has_batch else "cancelled")
        if level.step is not None and level.has_batch:
            session.stepper.end_step(level.step)
        elif level.step is not None:
            session.stepper.cancel_step(level.step)
        level.step = level.section = None

    def begin_phase(self, label: str) -> None:
        session = self._timer.session
        if session.is_on():
            self._levels.append(_Level(session.stepper.begin_phase(label)))

    def end_phase(self, label: str) -> None:
        start = self._levels[-1].phase
        if start is not None and self.phase == label:
            self.end_step()
            self._levels.pop()
            self._timer.session.recorder.leave(start)

    def abandon(self, error: BaseException | None) -> None:
        """Count all that is open. Where an `error` is known to have ended it, time it too."""
        session, levels, self._levels = self._timer.session, self._levels, [_Level()]
        for level in reversed(levels):
            for start in filter(None, (level.section, level.step, level.phase)):
                if error is None:
                    session.recorder.leave(start, "abandoned")
                else:
                    session.leave(start, error)

"""Timing a loop that we only hear of through callbacks, which do not always come in pairs."""

from gpumond.client.spans import Span
from gpumond.client.timer import Timer
from gpumond.model.region_stats import DATA_LABEL


class Loop:
    """A step is a row of sections, each ending where the next begins. Phases interrupt it."""

    def __init__(self, timer: Timer) -> None:
        self._timer = timer
        self._frames = [_Frame()]  # training, then each open phase

    @property
    def phase(self) -> str | None:
        span = self._frames[-1].phase
        return span.node.label if span else None

    @property
    def section(self) -> str | None:
        span = self._frames[-1].section
        return span.node.label if span and not span.closed else None

    def is_within(self, step: int) -> bool:
        """Whether training step `step` has had a batch, and is open."""
        frame = self._frames[0]
        return frame.step is not None and frame.step.step == step and frame.has_batch

    def begin(self) -> None:
        """Start afresh, whatever an interrupted run has left open."""
        self.abandon(None)
        if self._timer._is_on():
            self._timer._session.stepper.abandon_step()

    def await_batch(self, step: int | None = None) -> None:
        """Begin step `step`, unless it is open already, and a wait for data."""
        if self._timer._is_on():
            frame = self._frames[-1]
            self.begin_section(None)
            span = self._timer._session.stepper.begin_step(step)
            if span is not frame.step:
                frame.step, frame.has_batch = span, False
            self.begin_section(DATA_LABEL)

    def got_batch(self) -> None:
        self._frames[-1].has_batch = True
        self.begin_section(None)

    def begin_section(self, label: str | None) -> None:
        frame = self._frames[-1]
        if frame.section is not None:
            self._timer._recorder.leave(frame.section)
        frame.section = (
            self._timer._recorder.enter(label) if label and self._timer._is_on() else None
        )

    def end_section(self, label: str) -> None:
        if self.section == label:
            self.begin_section(None)

    def end_step(self) -> None:
        """End the open step. If no batch came for it, it never was."""
        frame, stepper = self._frames[-1], self._timer._session.stepper
        if frame.section is not None:
            self._timer._recorder.leave(frame.section, keep=frame.has_batch)
        if frame.step is not None:
            (stepper.end_step if frame.has_batch else stepper.cancel_step)(frame.step)
        frame.step = frame.section = None

    def begin_phase(self, label: str) -> None:
        if self._timer._is_on():
            self._frames.append(_Frame(self._timer._session.stepper.begin_phase(label)))

    def end_phase(self, label: str) -> None:
        span = self._frames[-1].phase
        if span is not None and self.phase == label:
            self.end_step()
            self._frames.pop()
            self._timer._recorder.leave(span)

    def abandon(self, error: BaseException | None) -> None:
        """Count all that is open. Where an `error` is known to have ended it, time it too."""
        frames, self._frames = self._frames, [_Frame()]
        spans = [s for f in reversed(frames) for s in (f.section, f.step, f.phase) if s]
        for span in (span for span in spans if not span.closed):
            if error is None:
                self._timer._recorder.abandon(span)
            else:
                span.raised = True
                self._timer._session.out_of_memory.note(error, span)
                self._timer._recorder.leave(span)


class _Frame:
    def __init__(self, phase: Span | None = None) -> None:
        self.phase = phase
        self.step: Span | None = None
        self.section: Span | None = None
        self.has_batch = False

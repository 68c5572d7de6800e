"""Marking what the finder has found: a step is a row of sections, and phases lie between steps."""

import itertools
import math
from collections.abc import Sequence

from gpumond.client.cuda.streams import HOST, Place
from gpumond.client.cuda.torch_calls import loader_worker
from gpumond.client.record.marks import Outcome, Start
from gpumond.client.session import Session
from gpumond.model.points import StepSource

BUDGET = 0.01


class Marker:
    """In a step that the budget only counts, a section is one append to the queue."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.step: Start | None = None
        self.section: str | None = None
        self.evaluation: Start | None = None
        self.samples = 0  # of the open step
        self.sections: list[str] = []  # so far, if that is timed
        self._section: Start | None = None
        self._recorder = session.recorder
        self._stepper = session.stepper

    def is_on(self, source: StepSource) -> bool:
        return loader_worker() is None and self.session.time_without_edits(source, BUDGET)

    def is_in_step(self) -> bool:
        """A step that was open while a notebook rested has no known end, and is only counted."""
        if self.step is self.session.rest.last_step:
            self.abandon_step()
        return self.step in self._recorder.open

    def next_step(self) -> None:
        step, self.sections = self.step, []
        self._wind_up()
        if step is not None and step in self._recorder.open:
            self.step = self._stepper.next_step(step)
        else:
            self.step = self._stepper.begin_step()

    def add_counted_steps(self, ends: Sequence[tuple[float, int]], sections: Sequence[str]) -> None:
        """The open step, and those after it, ended at these times, and had so many samples."""
        step, recorder, stepper = self.step, self._recorder, self._stepper
        if step is None or step not in recorder.open:
            return
        nodes = [recorder.tree.child(step.node, label) for label in sections]
        counts_samples = "samples" not in self.session.counted_names
        rested_s = math.inf  # a notebook's rest lies in the longest of them
        if ends and step is self.session.rest.last_step:
            times = [step.began, *(ended for ended, _ in ends)]
            rested_s = max(later - earlier for earlier, later in itertools.pairwise(times))
        for ended, samples in ends:
            recorder.queue.put_counted(nodes)
            if samples and counts_samples:
                stepper.count_in(step, {"samples": samples})
            is_rest = ended - step.began >= rested_s
            step = self.step = stepper.next_step_at(step, ended, "abandoned" if is_rest else None)
        self.sections = []

    def end_step(self) -> None:
        if self.is_in_step() and self.step is not None:
            self._wind_up()
            self._stepper.end_step(self.step)
        self.step = None

    def cancel_step(self) -> None:
        """It was none: no batch came, or nothing was trained."""
        self.samples = 0
        self.cancel_section()
        if self.step is not None:
            self._stepper.cancel_step(self.step)
        self.step = None

    def abandon_step(self) -> None:
        """Count it, where its end is not known."""
        self.cancel_section()
        self._wind_up()
        if self.step is not None:
            self._recorder.leave(self.step, "abandoned")
        self.step = None

    def begin_section(self, label: str) -> None:
        if label != self.section and (step := self.step) is not None:
            if self.section is not None:
                self.end_section()
            self.section = label
            if step.weight:
                self._section = self._recorder.enter(label)
                self.sections.append(label)

    def end_section(self, error: BaseException | None = None) -> None:
        label, self.section = self.section, None
        if self._section is not None:
            self.session.leave(self._section, error)
            self._section = None
        elif label is not None and error is not None:
            self.session.leave(self._recorder.enter(label), error)
        elif label is not None:
            self.count_section(label)

    def cancel_section(self) -> None:
        if self._section is not None:
            self._recorder.leave(self._section, "cancelled")
        self.section = self._section = None

    def abandon_section(self, label: str) -> None:
        """Count one that lay before its step began."""
        self._recorder.leave(self._recorder.enter(label), "abandoned")

    def count_section(self, label: str) -> None:
        if self.step is not None:
            self._recorder.queue.put_counted([self._recorder.tree.child(self.step.node, label)])

    def begin_phase(self, label: str) -> Start:
        return self._stepper.begin_phase(label)

    def end_evaluation(self, outcome: Outcome = None) -> None:
        if self.evaluation is not None:
            self._recorder.leave(self.evaluation, outcome)
        self.evaluation = None

    def begin_compiling(self, thread: int) -> Start:
        """It interrupts all that is open in the program's `thread`, but may run in autograd's."""
        recorder = self._recorder
        others = tuple(start for start in reversed(list(recorder.open)) if start.thread == thread)
        node = recorder.tree.child(recorder.tree.root, "compile", "phase")
        return recorder.interrupt(others, node, None, None, Place(HOST))

    def _wind_up(self) -> None:
        if self.section is not None:
            self.end_section()
        if self.samples and self.step is not None and "samples" not in self.session.counted_names:
            self._stepper.count_in(self.step, {"samples": self.samples})
        self.samples = 0

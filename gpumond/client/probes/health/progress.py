"""Following a process's progress from outside its loop, which pays nothing for it."""

import sys
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from gpumond.client.probes.calls import Calls
from gpumond.client.probes.health.activity import ActivityProbe
from gpumond.client.probes.health.loop import TrainingLoop
from gpumond.client.probes.health.stands import stacks_of, stand_of
from gpumond.client.process.endings import uncaught_error
from gpumond.client.record.marks import Start
from gpumond.model.health.heartbeats import Stacks, Stand

if TYPE_CHECKING:
    from gpumond.client.session import Session

_NOTE_LOOP_EVERY_S = 2.0
_DEBUGGERS = ("pdb", "ipdb", "_pydevd_bundle")


class Progress:
    """A region or a step that begins or ends is progress, and so is work that is getting on."""

    def __init__(self, session: "Session") -> None:
        self.skipped_steps: Callable[[], int] = int  # that have ended, and have yet to be marked
        self.probe = ActivityProbe(session.recorder.streams, session.system.clock)
        self.loop = TrainingLoop()
        self._session = session
        self._marks: object = None
        self._counted = 0, 0
        session.boundary.add("follow the loop", self._note_loop, _NOTE_LOOP_EVERY_S)

    @property
    def step(self) -> int | None:
        step = self._session.recorder.step
        return None if step is None else step + self.skipped_steps()

    @property
    def thread(self) -> int:
        """The one that trains."""
        step, opened = self._session.stepper.training_step, list(self._session.recorder.open)
        for start in [step] if step in opened else reversed(opened):
            if start is not None:
                return start.thread
        return threading.main_thread().ident or 0

    @property
    def region(self) -> str | None:
        """Hooks open no region in a step that the budget only counts."""
        start, activity = self._innermost(), self.probe.latest
        seen = activity.calls.region if activity else None
        if start is None or (seen and start.node.is_step and self._session.source is not None):
            return seen
        return start.node.site.path

    def has_new_marks(self) -> bool:
        recorder, steps = self._session.recorder, self._session.stepper.steps_begun
        began = [start.began for start in list(recorder.open)]
        marks = steps, self.skipped_steps(), recorder.regions_timed, began
        is_new, self._marks = marks != self._marks, marks
        return self._has_counted_more() or is_new or self._session.capturer.is_pausing

    def is_getting_on(self) -> bool:
        start = self._innermost()
        in_phase = start is not None and start.node.site.phase is not None
        in_step = start is not None and start.node.site.in_training_step
        if in_step and (activity := self.probe.latest) and start and start.node.is_step:
            in_step = activity.calls.is_fetching or self.loop.holds(activity.calls)
        return self.probe.is_getting_on(self.thread, in_step=in_step, in_phase=in_phase)

    def stand(self) -> Stand | None:
        if (activity := self.probe.latest) is None:
            return None
        calls = activity.calls
        in_loop = self.step is not None and self.loop.holds(calls)
        stand = stand_of(self.probe, activity, self.thread, in_loop=in_loop)
        cannot_exit = stand.handling is not None and uncaught_error() is not None
        should_move = in_loop or cannot_exit or stand.wait is not None or self._is_at_work(calls)
        return replace(stand, is_idle=not should_move or calls.is_in(*_DEBUGGERS))

    def stacks(self) -> Stacks | None:
        activity = self.probe.latest
        return stacks_of(self.probe, activity, self.thread) if activity else None

    def _has_counted_more(self) -> bool:
        """Regions that a budget only counts leave no trace but in the consumer's window."""
        window = self._session.points.window
        before, self._counted = self._counted, (id(window), len(window.counted))
        return bool(window.counted) and self._counted != before

    def _is_at_work(self, calls: Calls) -> bool:
        """Outside the loop. What hooks have opened may stay open after the work is done."""
        if calls.region is not None or calls.is_compiling:
            return True
        start, step = self._innermost(), self._session.stepper.training_step
        if start is None or self._session.source is not None:
            return False
        if start.node.is_step:  # only `step()` leaves one open
            return start.node.site.phase is None and self.loop.at_step_end is None
        return step is None or start.began > step.began

    def _innermost(self) -> Start | None:
        thread, opened = self.thread, reversed(list(self._session.recorder.open))
        return next((s for s in opened if s.thread == thread and s.node.label is not None), None)

    def _note_loop(self, _: int) -> None:
        self.loop.at_step_end = Calls.from_frame(sys._getframe(1))

"""Taking requests for captures, and carrying each out between the right steps."""

import math
import os
from collections import deque
from dataclasses import replace
from typing import TYPE_CHECKING

from gpumond.client.cuda.torch_calls import loader_worker
from gpumond.client.probes.capture.allocations import MemoryTrend
from gpumond.client.probes.capture.hazards import reason_to_stand_down
from gpumond.client.probes.capture.keeper import Keeper
from gpumond.client.probes.capture.recording import Recorded, Recording
from gpumond.client.record.marks import Capturing, End, FinishedRegion
from gpumond.model.captures import CAPTURE_VARIABLE, CaptureNote, CaptureRequest
from gpumond.startup.sitecustomize import OFF

if TYPE_CHECKING:
    from gpumond.client.session import Session

# Ranks agree on a count of steps without talking, and would not on a time or a steady pace.
SETTLED_AFTER_STEPS = 10
_STEPS_TO_RECOVER = 2  # the GPU's queue fills again, and the ranks wait for the last to go on
_MOST_TRIES = 3
_ENDED = "the program ended"


class Capturer:
    """Until it is asked for something, the training thread runs none of its code."""

    def __init__(self, session: "Session") -> None:
        self.trend = MemoryTrend()
        self.times_every_step = False  # no budget holds, so that no step's end is missed
        self._session = session
        self._keeper: Keeper | None = None
        self._waiting: deque[CaptureRequest] = deque()  # the first is the one under way
        self._recording: Recording | None = None
        self._tries = 0
        self._steps_to_recover = 0
        self._steps_to_settle: int | None = None  # None unless `gpumond run --capture` waits
        self._has_settled = False
        self._last_step: int | None = None

    @property
    def is_pausing(self) -> bool:
        recording = self._recording
        return recording is not None and recording.is_pausing

    def start(self) -> None:
        session = self._session
        self._keeper = None
        if session.points.writer is not None and loader_worker() is None:
            self._keeper = Keeper(session.points.writer, session, self.ask)
            self._keeper.start()
            self.settle_anew()

    def settle_anew(self) -> None:
        """The steps so far were not the training, or there were none."""
        is_wanted = os.environ.get(CAPTURE_VARIABLE, "").strip().lower() not in ("", *OFF)
        if is_wanted and self._keeper is not None and not self._has_settled:
            self._steps_to_settle = SETTLED_AFTER_STEPS
            self._follow_next_step()

    def ask(self, request: CaptureRequest) -> None:
        """From any thread. The program's own request joins one like it that has yet to begin."""
        has_begun = self._recording is not None
        if self._keeper is not None and request not in list(self._waiting)[has_begun:]:
            self._waiting.append(request)
            self._follow_next_step()

    def end_recording(self) -> None:
        """The steps are over. What is under way is kept, and all else gets its answer."""
        with self._session.warnings.isolating("end a capture"):
            self._end_recording()

    def _end_recording(self) -> None:
        if self._recording is not None:
            self._recording.cut(_ENDED)
        while self._waiting:
            self._decline(f"{_ENDED} before a whole step was recorded")
        if self._steps_to_settle is not None and self._last_step is not None:
            self._waiting.append(CaptureRequest())
            self._decline(f"{_ENDED} within the {SETTLED_AFTER_STEPS} steps that it has to settle")
        self._steps_to_settle = self._last_step = None

    def close(self, timeout_s: float) -> None:
        """Wait until the traces and their summaries are in the log."""
        self.end_recording()
        keeper, self._keeper = self._keeper, None
        if keeper is not None:
            keeper.close(timeout_s)

    def _follow_next_step(self) -> None:
        self._session.boundary.after_next_step("capture steps", self._after_step)

    def _after_step(self, end: End) -> None:
        region = FinishedRegion(*end)
        step, step_s = region.start.step or 0, region.host_ms / 1e3
        try:
            self._advance(step, step_s)
        except Exception as error:  # noqa: BLE001 - the one who asked has to hear of it
            cause = f"it failed ({type(error).__name__}: {error})".splitlines()[0]
            self._tries = _MOST_TRIES
            if Recording.current is self._recording is not None:
                self._recording.cut(cause)
            elif self._waiting:
                self._decline(cause)
        is_at_work = bool(self._waiting or self._steps_to_recover or self._steps_to_settle)
        self._last_step = step if is_at_work else None
        if is_at_work:
            self._follow_next_step()
        if is_at_work != self.times_every_step:
            self.times_every_step = is_at_work
            self._session.renew_budget()

    def _advance(self, step: int, step_s: float) -> None:
        if self._recording is not None:
            self._recording.step_ended(step, step_s)
            return
        if self._steps_to_recover:
            self._steps_to_recover -= 1
            if not self._steps_to_recover:
                self._send(Capturing(False))
            return
        if self._steps_to_settle is not None:
            self._settle(step)
        if self._waiting and self._is_due(step):
            self._begin(step_s)

    def _settle(self, step: int) -> None:
        self._session.read_levels(step)  # there have been too few to show a trend
        self._steps_to_settle = (self._steps_to_settle or 1) - 1 or None
        if self._steps_to_settle is None:
            self._has_settled = self._session.source not in ("batches", "calls")
            self._waiting.append(CaptureRequest())

    def _is_due(self, step: int) -> bool:
        """A rank that is too late takes a later turn, as others that are as late do."""
        request, possible = self._waiting[0], step + 2
        if request.first_step is None:
            return True
        if self._last_step is not None and step < self._last_step:  # the count has begun anew
            return True
        if self._last_step is None and possible > request.first_step:
            turns = math.ceil((possible - request.first_step) / request.turn_steps)
            first_step = request.first_step + turns * request.turn_steps
            self._waiting[0] = replace(request, first_step=first_step)
            return possible == first_step
        return possible >= request.first_step

    def _begin(self, step_s: float) -> None:
        session = self._session
        reason = reason_to_stand_down(on_gpu=bool(session.recorder.streams.devices))
        if Recording.current is not None:
            reason = "another timer of the program is making one"
        if reason is not None:
            self._decline(reason)
            return
        self._tries += 1
        self._send(Capturing(True))
        self._steps_to_recover = _STEPS_TO_RECOVER
        self._recording = Recording(
            session.recorder,
            session.warnings,
            self._waiting[0].steps,
            self._recorded,
            takes_phases=self._tries == _MOST_TRIES,  # each step seems to have one
        )
        self._recording.begin(self.trend, step_s)

    def _recorded(self, recorded: Recorded) -> None:
        self._recording = None
        if not self._waiting:  # the timer was closed from another thread
            recorded.discard()
        elif recorded.trace is not None and self._keeper is not None:
            request, self._tries = self._waiting.popleft(), 0
            note = CaptureNote(
                request.name,
                first_step=recorded.first_step,
                steps=recorded.steps,
                pause_ms=recorded.pause_ms,
                memory=recorded.memory,
                cut_by=recorded.cut_by,
            )
            self._keeper.keep(note, recorded.trace)
        elif self._tries < _MOST_TRIES:
            self._waiting[0] = replace(self._waiting[0], first_step=None)
        else:
            self._decline(f"{recorded.cut_by} before a whole step was recorded")

    def _decline(self, reason: str) -> None:
        request, self._tries, self._recording = self._waiting.popleft(), 0, None
        self._session.warnings.begin(reason, f"No capture was made: {reason}.")
        if self._keeper is not None:
            self._keeper.note(CaptureNote(request.name, problem=reason))

    def _send(self, message: Capturing) -> None:
        self._session.recorder.queue.marks.append(message)

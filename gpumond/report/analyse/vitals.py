"""What a rank's heartbeats say: where it last stood, its hangs that ended, and its failure."""

from dataclasses import dataclass, replace

from gpumond.model.health.hangs import RankState
from gpumond.model.health.heartbeats import (
    Failure,
    HangEnded,
    Heartbeat,
    ProcessState,
    Stacks,
    beat_interval_s,
)
from gpumond.model.points import Ending, Point

_PAUSES_KEPT = 16  # the longest
_SILENT_AFTER_BEATS = 3
_DYING_S = 10.0  # an exception closes regions, which looks like progress


@dataclass(frozen=True)
class Pause:
    """A time in which a rank stood still, or was silent."""

    began: float
    ended: float
    state: RankState  # as of its last heartbeat
    stacks: Stacks | None = None


class Vitals:
    def __init__(self, rank: int) -> None:
        self.state = RankState(rank, heard_at=0.0)
        self.has_heartbeats = False
        self.stacks: Stacks | None = None  # of the hang that it is in
        self.pauses: list[Pause] = []
        self.failure: Failure | None = None
        self.failed_at = self.ended_at = 0.0
        self._beat_at = 0.0

    def add(self, wall_time: float, value: object) -> None:
        heartbeat, has_ended = None, self.state.has_ended
        if isinstance(value, Point):
            heartbeat, has_ended = self._implied_by(value), False
        elif isinstance(value, Heartbeat):
            heartbeat, has_ended = value, False
        elif isinstance(value, Stacks):
            self.stacks = value
        elif isinstance(value, Failure):
            self.failure, self.failed_at = value, wall_time
        elif isinstance(value, Ending):
            has_ended, self.ended_at = True, wall_time
        elif not isinstance(value, HangEnded):  # the heartbeat beside it says the same
            return
        if heartbeat:
            self._note_pause(wall_time, heartbeat)
            self.has_heartbeats |= heartbeat is value
            self._beat_at = wall_time
        heartbeat = heartbeat or self.state.heartbeat
        self.state = RankState(self.state.rank, wall_time, heartbeat, has_ended)

    def close(self, ending: Ending | None) -> None:
        """A failure that the process has outlived is none. A hang that it died of has not ended."""
        goes_on = self.state.heard_at > self.failed_at + _DYING_S
        if (ending and not ending.error) or (not ending and goes_on):
            self.failure = None
        if not (ending and ending.error):
            return
        for pause in self.pauses:
            if pause.state.heartbeat.stand and pause.ended > self.state.heard_at - _DYING_S:
                has_gone_on = (self.state.heartbeat.step or 0) > (
                    pause.state.heartbeat.step or 0
                ) + 1
                if not has_gone_on:
                    self.state, self.stacks = pause.state, pause.stacks
        if self.state.heartbeat.is_overdue:
            self.state = replace(self.state, has_ended=False)

    def state_at(self, wall_time: float) -> RankState:
        """Outside its pauses, it was moving."""
        for pause in self.pauses:
            if pause.began <= wall_time <= pause.ended:
                return pause.state
        if wall_time >= self.state.heard_at:
            return self.state
        return RankState(self.state.rank, wall_time)

    def seen_by_it(self, wall_time: float | None) -> dict[int, ProcessState]:
        """Its siblings by PID, in the pause around a time, or else in the hang that it is in."""
        stacks = self.stacks
        if wall_time is not None:
            stacks = next((p.stacks for p in self.pauses if p.began <= wall_time <= p.ended), None)
        return dict(stacks.siblings) if stacks else {}

    def _implied_by(self, point: Point) -> Heartbeat | None:
        """Steps that ended after the last heartbeat say as much as a new one."""
        last, steps = self.state.heartbeat, point.steps
        if steps is None or steps.last < (last.step or 0):
            return None
        if last.stand and steps.ended <= self._beat_at:
            return None
        return Heartbeat(steps.last + 1, None, 0.0, last.hang_after_s)

    def _note_pause(self, wall_time: float, new: Heartbeat) -> None:
        old = self.state.heartbeat
        if (
            not self.has_heartbeats
            or self.state.has_ended
            or (old.stand and new.quiet_s > old.quiet_s)
        ):
            return
        silent_s = wall_time - self.state.heard_at
        if old.stand or silent_s > _SILENT_AFTER_BEATS * beat_interval_s(old.hang_after_s):
            stacks = self.stacks if old.is_overdue else None
            self.pauses.append(Pause(self._beat_at - old.quiet_s, wall_time, self.state, stacks))
            self.pauses.sort(key=lambda pause: pause.began - pause.ended)
            del self.pauses[_PAUSES_KEPT:]
        if old.is_overdue:
            self.stacks = None

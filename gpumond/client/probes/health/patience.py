"""For how long a process has made no progress, and how long is too long."""

import math

from gpumond.client.settings import HangAfter
from gpumond.model.health.heartbeats import beat_interval_s

LEAST_DEFAULT_S = 120.0
BEFORE_STEPS_S = 300.0  # hosts start at different times
_TIMES_LONGEST_PAUSE = 3
_LONGEST_LOOK_S = 1.0
_SHORTEST_LOOK_S = 0.02
_CLOSE_LOOK_FROM_S = 10.0
_SUSPENDED_FROM_LOOKS = 3


class Patience:
    """By default, three times the longest pause that the run has come back from."""

    def __init__(self) -> None:
        self.setting: HangAfter = None
        self.has_steps = False
        self.quiet_s = 0.0
        self.has_news = False  # it has just run out, or the process has just been resumed
        self._is_warm = False
        self._longest_pause_s = 0.0
        self._looked_at = 0.0

    @property
    def hang_after_s(self) -> float | None:
        if self.setting is not None:
            return None if self.setting == "off" else self.setting
        least_s = LEAST_DEFAULT_S if self.has_steps else BEFORE_STEPS_S
        return max(least_s, _TIMES_LONGEST_PAUSE * self._longest_pause_s)

    @property
    def look_every_s(self) -> float:
        return max(min(beat_interval_s(self.hang_after_s) / 2, _LONGEST_LOOK_S), _SHORTEST_LOOK_S)

    @property
    def is_worth_a_look(self) -> bool:
        """A close look takes some milliseconds, so ordinary steps get none."""
        limit_s = self.hang_after_s
        return limit_s is not None and self.quiet_s >= min(limit_s / 4, _CLOSE_LOOK_FROM_S)

    def restart(self, now: float) -> None:
        self._looked_at = now

    def pass_time(self, now: float) -> float:
        """Gives the time that counts. A look that comes very late was suspended with the rest."""
        passed_s = min(now - self._looked_at, _SUSPENDED_FROM_LOOKS * self.look_every_s)
        limit_s = self.hang_after_s or math.inf
        runs_out = self.quiet_s < limit_s <= self.quiet_s + passed_s
        self.has_news, self._looked_at = runs_out or now - self._looked_at > passed_s, now
        self.quiet_s += passed_s
        return passed_s

    def note_progress(self) -> float:
        """Gives the length of the pause that has ended."""
        pause_s, self.quiet_s = self.quiet_s, 0.0
        if self._is_warm:  # the first step compiles, and waits for the other hosts
            self._longest_pause_s = max(self._longest_pause_s, pause_s)
        self._is_warm = self.has_steps
        return pause_s

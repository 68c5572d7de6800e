"""The one schedule that the daemon and its sources share."""

import functools
import math
import time
from dataclasses import dataclass

POLL_S = 0.5
"""What changes fast, such as memory in use, is read at least this often."""

SLOW_S = 5.0
"""What is costly to read is read no more often than this."""

SHORTEST_SPAN_S = 0.12
"""The driver cannot measure over less time than this."""

# Unlike time.monotonic, this clock runs on while the machine sleeps. All processes share it.
now = (
    functools.partial(time.clock_gettime, time.CLOCK_BOOTTIME)
    if hasattr(time, "CLOCK_BOOTTIME")
    else time.monotonic
)


@dataclass(frozen=True)
class Schedule:
    """Sampling times that never drift: interval `tick` ends at `origin_s + tick * interval_s`."""

    origin_s: float
    interval_s: float

    @classmethod
    def starting_now(cls, interval_s: float) -> "Schedule":
        """The first interval is a short one, so that nobody waits long for a sample."""
        return cls(now() + max(min(interval_s, POLL_S), 2 * SHORTEST_SPAN_S), interval_s)

    @property
    def grace_s(self) -> float:
        """How late a reading may come before the GPU counts as silent."""
        return min(max(1.5 * self.interval_s, 1.0), 20.0)

    def due(self, tick: int) -> float:
        return self.origin_s + tick * self.interval_s

    def last_tick(self, moment_s: float) -> int:
        """The latest interval to have ended by then; -1 before the first."""
        return max(math.floor((moment_s - self.origin_s) / self.interval_s), -1)

    def first_tick(self) -> tuple[int, float]:
        """For a source that starts now: its first interval, and when to end that interval.

        Interval 0 is not skipped for a slow start, since the next may be an hour away.
        """
        moment_s = now()
        ended = self.last_tick(moment_s)
        just_missed = moment_s < self.due(0) + min(self.interval_s / 4, self.grace_s / 2)
        tick = 0 if just_missed else ended + 1
        return tick, max(self.due(tick), moment_s + min(SHORTEST_SPAN_S, self.interval_s))

    def next_poll(self, moment_s: float) -> float:
        """Polls divide each interval evenly."""
        poll_s = self.interval_s / math.ceil(self.interval_s / POLL_S)
        return self.origin_s + (math.floor((moment_s - self.origin_s) / poll_s) + 1) * poll_s


class RateLimiter:
    """A gate that is due at most once in `period_s`, less 3% for its caller's jitter."""

    def __init__(self, period_s: float) -> None:
        self._period_s = period_s
        self._next_s = -math.inf

    def is_due(self) -> bool:
        moment_s = now()
        if moment_s < self._next_s:
            return False
        self._next_s = moment_s + 0.97 * self._period_s
        return True


class Backoff:
    """Waits that double with each failure."""

    def __init__(self, first_s: float, longest_s: float) -> None:
        self._first_s = self._next_s = first_s
        self._longest_s = longest_s

    def next_wait_s(self) -> float:
        wait_s, self._next_s = self._next_s, min(2 * self._next_s, self._longest_s)
        return wait_s

    def reset(self) -> None:
        self._next_s = self._first_s

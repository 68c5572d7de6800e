"""When the next stack sample is due, and waking for it on time."""

import contextlib
import os
import random
import sys
import threading
import time
from collections.abc import Iterator

_COST_SHARE = 0.004  # of the loop's time
_HANDOVER_S = 0.00025  # what the loop loses in giving the GIL up and getting it back
_SHORTEST_GAP_S, _LONGEST_GAP_S = 0.01, 0.25
_LONGEST_FIRST_GAP_S = 0.02
_SLOWER_OUTSIDE_STEPS = 2
_AT_FULL_RATE_S = 10.0  # from then on, each doubling of the run's length adds as many samples
_MEMORY = 0.05  # the weight of the latest sample in a running mean
_LATE_S = 0.001
_CAREFUL_SAMPLES = 100
_QUICK_SWITCH_S = 0.000317  # which no program would choose

_usual_switch_s = sys.getswitchinterval()


class Ticks:
    """A sample costs the loop nothing while the GPU has work queued, so they come faster then."""

    def __init__(self, stopped: threading.Event) -> None:
        self.late_s = 0.0  # of the latest sample
        self._stopped = stopped
        self._last_due = time.perf_counter()
        self._sampled_s = [0.0, 0.0]  # outside steps, and in them
        self._random = random.Random()
        self._cost_s = 0.0
        self._cpu_s = time.thread_time()
        self._careful_samples = 0

    def wait(self, *, is_in_steps: bool) -> float | None:
        """Gives the seconds that the sample stands for, or None once stopped.

        Gaps vary, or they would lock onto the step. A call that keeps the GIL counts for the
        samples that came due in it, and does not put off the next: a short stretch that follows it
        would then never be seen.
        """
        gap_s = self._gap_s(is_in_steps)
        due = self._last_due + gap_s * self._random.uniform(0.7, 1.3)
        if self._careful_samples:
            self._careful_samples -= 1
            self._sleep_until(due - sys.getswitchinterval() - _LATE_S)
            with _switching_quickly():
                self._sleep_until(due)
        else:
            self._sleep_until(due)
            _restore_switching()
        self.late_s = max(time.perf_counter() - due, 0.0)
        due += self.late_s // gap_s * gap_s
        weight_s, self._last_due = due - self._last_due, due
        self._sampled_s[is_in_steps] += weight_s
        return None if self._stopped.is_set() else weight_s

    def charge(self, *, holds_up_the_loop: bool) -> None:
        """For all that this thread has done since the last sample, and for waking it."""
        before_s, self._cpu_s = self._cpu_s, time.thread_time()
        wakes = 2 if self._careful_samples else 1
        cost_s = self._cpu_s - before_s + wakes * _HANDOVER_S
        self._cost_s += _MEMORY * (cost_s * holds_up_the_loop - self._cost_s)

    def _gap_s(self, is_in_steps: bool) -> float:
        """The first steps are sampled fast at any cost, so that a short run gets an answer."""
        age = max(self._sampled_s[is_in_steps] / _AT_FULL_RATE_S, 1.0)
        affordable_s = min(self._cost_s / _COST_SHARE, _LONGEST_FIRST_GAP_S * age**4)
        gap_s = _SHORTEST_GAP_S * age * (1 if is_in_steps else _SLOWER_OUTSIDE_STEPS)
        return max(min(gap_s, _LONGEST_GAP_S), affordable_s)

    def _sleep_until(self, due: float) -> None:
        if (left_s := due - time.perf_counter()) > 0:
            self._stopped.wait(left_s)
            if time.perf_counter() - due > _LATE_S:
                self._careful_samples = _CAREFUL_SAMPLES


@contextlib.contextmanager
def _switching_quickly() -> Iterator[None]:
    """Plain Python keeps the GIL for 5 ms, so its last 5 ms would count for the next torch call.

    A loop that has kept us waiting is asked for the GIL at once, for the moment of each sample.
    """
    global _usual_switch_s
    if not _is_switching_quickly():
        _usual_switch_s = sys.getswitchinterval()
    sys.setswitchinterval(_QUICK_SWITCH_S)
    try:
        yield
    finally:
        _restore_switching()


def _is_switching_quickly() -> bool:
    return abs(sys.getswitchinterval() - _QUICK_SWITCH_S) < 2e-6


def _restore_switching() -> None:
    """Also where the program has read our value, and set it again later."""
    if _is_switching_quickly():
        sys.setswitchinterval(_usual_switch_s + 1e-7)  # it is cut to whole microseconds


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restore_switching)

"""How long a thread is ready to run, and has no core."""

import contextlib
import threading
import time
from pathlib import Path


def time_preempted_s(ident: int) -> float:
    """Since the thread began. Only Linux tells."""
    for thread in threading.enumerate():
        if thread.ident == ident:
            with contextlib.suppress(OSError):
                times_ns = Path(f"/proc/self/task/{thread.native_id}/schedstat").read_bytes()
                return int(times_ns.split()[1]) / 1e9
    return 0.0


class CoreWait:
    """The wait for a core within training steps, leaving out evaluations and other phases."""

    def __init__(self) -> None:
        self._thread: int | None = None
        self._since = self._preempted_before_s = 0.0
        self._steps_s = self._waited_s = 0.0

    def follow(self, thread: int | None) -> None:
        """`thread` is in a training step now. The kernel is asked only when that changes."""
        if thread != self._thread:
            self._go_on_with(thread)

    def take(self) -> tuple[float, float]:
        """The seconds in steps since the last call, and the wait within them."""
        self._go_on_with(self._thread)
        taken, self._steps_s, self._waited_s = (self._steps_s, self._waited_s), 0.0, 0.0
        return taken

    def _go_on_with(self, thread: int | None) -> None:
        now = time.monotonic()
        if self._thread is not None:
            self._steps_s += now - self._since
            self._waited_s += max(time_preempted_s(self._thread) - self._preempted_before_s, 0.0)
        self._thread, self._since = thread, now
        if thread is not None:
            self._preempted_before_s = time_preempted_s(thread)

"""How long the training loop is ready to run, and has no core. Only Linux tells."""

import contextlib
import threading
import time
from pathlib import Path

_TASKS = Path("/proc/self/task")
_AUTOGRAD = b"pt_autograd"  # how the names of its threads begin


def time_preempted_s(ident: int) -> float:
    """Since the thread began."""
    return _ran_and_waited_s(_tasks_of(ident))[1]


class CoreWait:
    """The wait for a core within training steps, leaving out evaluations and other phases.

    On a GPU, the loop's thread takes turns with autograd's. The waits of both count, but not the
    time in which one waits because the other has the core.
    """

    def __init__(self) -> None:
        self._thread: int | None = None
        self._autograd: list[Path] = []
        self._tasks: list[Path] = []
        self._before = 0.0, 0.0, 0.0
        self._steps_s = self._ran_s = self._waited_s = 0.0

    def follow(self, thread: int | None) -> None:
        """`thread` is in a training step now. The kernel is asked only when that changes."""
        if thread != self._thread:
            self._go_on_with(thread)

    def take(self) -> tuple[float, float]:
        """The seconds in steps since the last call, and the wait within them."""
        self._autograd = self._autograd or _autograd_tasks()
        self._go_on_with(self._thread)
        steps_s, waited_s = self._steps_s, min(self._waited_s, self._steps_s - self._ran_s)
        self._steps_s = self._ran_s = self._waited_s = 0.0
        return steps_s, max(waited_s, 0.0)

    def _go_on_with(self, thread: int | None) -> None:
        if self._thread is not None:
            pairs = zip(self._before, self._clocks(), strict=True)
            steps_s, ran_s, waited_s = (max(now - before, 0.0) for before, now in pairs)
            self._steps_s += steps_s
            self._ran_s += ran_s
            self._waited_s += waited_s
        self._thread = thread
        if thread is not None:
            self._tasks = _tasks_of(thread) + self._autograd
            self._before = self._clocks()

    def _clocks(self) -> tuple[float, float, float]:
        return time.monotonic(), *_ran_and_waited_s(self._tasks)


def _tasks_of(ident: int) -> list[Path]:
    return [_TASKS / str(each.native_id) for each in threading.enumerate() if each.ident == ident]


def _autograd_tasks() -> list[Path]:
    try:
        tasks = _TASKS.iterdir()
        return [task for task in tasks if (task / "comm").read_bytes().startswith(_AUTOGRAD)]
    except OSError:  # also where one has just ended; the next reading looks again
        return []


def _ran_and_waited_s(tasks: list[Path]) -> tuple[float, float]:
    ran_ns = waited_ns = 0
    for task in tasks:
        with contextlib.suppress(OSError):
            ran, waited, _ = (task / "schedstat").read_bytes().split()
            ran_ns, waited_ns = ran_ns + int(ran), waited_ns + int(waited)
    return ran_ns / 1e9, waited_ns / 1e9

"""All the processes of a command, and ending them.

No process group or session holds them all: torchrun gives each rank its own. A PID in a log is
never signalled, since it may be a container's.
"""

import contextlib
import os
import signal
import time
from collections.abc import Iterable

import psutil

MARK_VARIABLE = "GPUMOND_COMMAND_ID"

_KILL_S = 5.0
_POLL_S = 0.1


class CommandProcesses:
    """Those that descend from the command, or once did, or have inherited its mark."""

    def __init__(self) -> None:
        self.mark = os.urandom(8).hex()
        self._known: set[psutil.Process] = set()  # psutil tells a reused PID by its start

    def add(self, pid: int) -> None:
        with contextlib.suppress(psutil.Error):
            self._known.add(psutil.Process(pid))

    def refresh(self) -> set[psutil.Process]:
        """Call it now and then, since a process whose parent ends is nobody's descendant."""
        found: set[psutil.Process] = set()
        for process in sorted(filter(_lives, self._known), key=psutil.Process.create_time):
            if process not in found:
                with contextlib.suppress(psutil.Error):
                    found.update([process, *process.children(recursive=True)])
        self._known = set(filter(_lives, found))
        return self._known

    def end(self, grace_s: float) -> list[int]:
        """SIGTERM, and SIGKILL for what is left after `grace_s`. Gives the PIDs that survive."""
        processes = self._find_all()
        # While all are stopped, none can fail of another's end, and be taken for a crash.
        for number in (signal.SIGSTOP, signal.SIGTERM, signal.SIGCONT):
            _send(processes, number)
        until_s = time.monotonic() + grace_s
        while self.refresh() and time.monotonic() < until_s:
            time.sleep(_POLL_S)
        until_s = time.monotonic() + _KILL_S
        while (processes := self._find_all()) and time.monotonic() < until_s:
            _send(processes, signal.SIGKILL)
            time.sleep(_POLL_S)
        return sorted(process.pid for process in processes)

    def _find_all(self) -> set[psutil.Process]:
        for pid in psutil.pids():
            with contextlib.suppress(psutil.Error, OSError):
                if (process := psutil.Process(pid)).environ().get(MARK_VARIABLE) == self.mark:
                    self._known.add(process)
        return self.refresh()


def _lives(process: psutil.Process) -> bool:
    """One whose first thread has ended reads as a zombie while its others run."""
    with contextlib.suppress(psutil.Error):
        is_over = process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
        return process.is_running() and not is_over
    return False


def _send(processes: Iterable[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)

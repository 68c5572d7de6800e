"""Running a command as if nothing stood between it and the user.

It stays in our process group, so it has the terminal and job control as any command does.
"""

import contextlib
import os
import queue
import signal
import subprocess
import threading
from collections.abc import Iterator, Mapping, Sequence

_PASSED_ON = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGALRM")
_SAME_SIGNAL_WITHIN_S = 0.1


class Relay:
    """Catches signals from when it is entered, so that none ends us before the command."""

    def __init__(self) -> None:
        self._events: queue.SimpleQueue[int | None] = queue.SimpleQueue()
        self._restore = contextlib.ExitStack()

    def __enter__(self) -> "Relay":
        for number in (signal.Signals[name] for name in _PASSED_ON):
            if (
                signal.getsignal(number) != signal.SIG_IGN
            ):  # as under nohup: the command inherits it
                before = signal.signal(number, lambda number, _: self._events.put(number))
                self._restore.callback(signal.signal, number, before)
        return self

    def __exit__(self, *_: object) -> None:
        self._restore.close()

    def run(self, command: Sequence[str], environ: Mapping[str, str]) -> int:
        """Gives its status, which is negative for a signal. Raises OSError if it cannot start."""
        child = subprocess.Popen(command, env=environ, close_fds=False)

        def wait() -> None:
            child.wait()
            self._events.put(None)

        threading.Thread(target=wait, name="gpumond-wait", daemon=True).start()
        while True:
            with _witness() as witness:
                if (number := self._events.get()) is None:
                    return child.returncode
                if not (_died_of(witness, number) and _is_in_our_group(child)):
                    child.send_signal(number)


@contextlib.contextmanager
def _witness() -> Iterator["subprocess.Popen[bytes] | None"]:
    """A process that only stands in our group, to die of a signal that is sent to all of it.

    Ctrl-C and schedulers do that, and the command must not get theirs twice.
    """
    try:
        witness = subprocess.Popen(["/bin/sh", "-c", "ulimit -c 0; read _"], stdin=subprocess.PIPE)
    except OSError:
        yield None
        return
    with witness:
        yield witness
        witness.kill()


def _died_of(witness: "subprocess.Popen[bytes] | None", number: int) -> bool:
    with contextlib.suppress(subprocess.TimeoutExpired):
        return witness is not None and witness.wait(_SAME_SIGNAL_WITHIN_S) == -number
    return False


def _is_in_our_group(child: "subprocess.Popen[bytes]") -> bool:
    with contextlib.suppress(ProcessLookupError):
        return os.getpgid(child.pid) == os.getpgrp()
    return True

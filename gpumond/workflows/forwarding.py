"""Running a command as if nothing stood between it and the user.

It stays in our process group, so it has the terminal and job control as any command does.
"""

import contextlib
import os
import queue
import signal
import subprocess
import threading
import time
from collections.abc import Iterable, Mapping, Sequence

from gpumond.daemon.signals import SignalListener

_FORWARDED = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGALRM")
_REPORT_TIMEOUT_S = 0.5
_RECENT_S = 2.0


class SignalForwarder:
    """Catches signals from when it is entered, so that none ends us before the command."""

    def __init__(self) -> None:
        self._events: queue.SimpleQueue[int | None] = queue.SimpleQueue()

    def __enter__(self) -> "SignalForwarder":
        self._listener = SignalListener(_signals(), self._events.put)
        return self

    def __exit__(self, *_: object) -> None:
        self._listener.close()

    def run(self, command: Sequence[str], environ: Mapping[str, str]) -> int:
        """Gives its status, which is negative for a signal. Raises OSError if it cannot start."""
        child = subprocess.Popen(command, env=environ, close_fds=False)

        def wait() -> None:
            child.wait()
            self._events.put(None)

        threading.Thread(target=wait, name="gpumond-wait", daemon=True).start()
        with contextlib.closing(_GroupSignals()) as group:
            while (number := self._events.get()) is not None:
                if not (group.received(number) and _is_in_our_group(child)):
                    child.send_signal(number)
        return child.returncode


class _GroupSignals:
    """A shell that stands in our group, and tells which signals were sent to all of it.

    Ctrl-C and schedulers do that, and the command must not get theirs twice.
    """

    def __init__(self) -> None:
        self._received_at: dict[int, float] = {}
        self._changed = threading.Condition()
        self._shell: subprocess.Popen[bytes] | None = None
        traps = "".join(f"trap 'echo {n:d}; again=1' {n:d}; " for n in _signals())
        script = traps + 'while again=; read _ || [ "$again" ]; do :; done'  # ends when we do
        with contextlib.suppress(OSError):  # then every signal is passed on
            pipe = subprocess.PIPE
            self._shell = subprocess.Popen(["/bin/sh", "-c", script], stdin=pipe, stdout=pipe)
            threading.Thread(target=self._listen, args=[self._shell.stdout], daemon=True).start()

    def received(self, number: int) -> bool:
        since = time.monotonic() - _RECENT_S
        with self._changed:
            heard = self._changed.wait_for(
                lambda: self._received_at.get(number, 0) > since, _REPORT_TIMEOUT_S
            )
            self._received_at.pop(number, None)
        return heard

    def close(self) -> None:
        if self._shell:
            self._shell.kill()
            self._shell.wait()

    def _listen(self, lines: Iterable[bytes]) -> None:
        for line in lines:
            with self._changed:
                self._received_at[int(line)] = time.monotonic()
                self._changed.notify()


def _signals() -> list[signal.Signals]:
    """Without those that are ignored, as under nohup: the command inherits that."""
    numbers = (signal.Signals[name] for name in _FORWARDED)
    return [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]


def _is_in_our_group(child: "subprocess.Popen[bytes]") -> bool:
    with contextlib.suppress(ProcessLookupError):
        return os.getpgid(child.pid) == os.getpgrp()
    return True

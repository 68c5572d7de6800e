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

_PASSED_ON = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGALRM")
_TELLS_IN_S = 0.5
_HEARD_LATELY_S = 2.0


class Relay:
    """Catches signals from when it is entered, so that none ends us before the command."""

    def __init__(self) -> None:
        self._events: queue.SimpleQueue[int | None] = queue.SimpleQueue()

    def __enter__(self) -> "Relay":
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
        with contextlib.closing(_Witness()) as witness:
            while (number := self._events.get()) is not None:
                if not (witness.had(number) and _is_in_our_group(child)):
                    child.send_signal(number)
        return child.returncode


class _Witness:
    """A shell that stands in our group, and tells which signals were sent to all of it.

    Ctrl-C and schedulers do that, and the command must not get theirs twice.
    """

    def __init__(self) -> None:
        self._heard_at: dict[int, float] = {}
        self._news = threading.Condition()
        self._shell: subprocess.Popen[bytes] | None = None
        traps = "".join(f"trap 'echo {n:d}; again=1' {n:d}; " for n in _signals())
        script = traps + 'while again=; read _ || [ "$again" ]; do :; done'  # ends when we do
        with contextlib.suppress(OSError):  # then every signal is passed on
            pipe = subprocess.PIPE
            self._shell = subprocess.Popen(["/bin/sh", "-c", script], stdin=pipe, stdout=pipe)
            threading.Thread(target=self._listen, args=[self._shell.stdout], daemon=True).start()

    def had(self, number: int) -> bool:
        since = time.monotonic() - _HEARD_LATELY_S
        with self._news:
            heard = self._news.wait_for(lambda: self._heard_at.get(number, 0) > since, _TELLS_IN_S)
            self._heard_at.pop(number, None)
        return heard

    def close(self) -> None:
        if self._shell:
            self._shell.kill()
            self._shell.wait()

    def _listen(self, lines: Iterable[bytes]) -> None:
        for line in lines:
            with self._news:
                self._heard_at[int(line)] = time.monotonic()
                self._news.notify()


def _signals() -> list[signal.Signals]:
    """Without those that are ignored, as under nohup: the command inherits that."""
    numbers = (signal.Signals[name] for name in _PASSED_ON)
    return [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]


def _is_in_our_group(child: "subprocess.Popen[bytes]") -> bool:
    with contextlib.suppress(ProcessLookupError):
        return os.getpgid(child.pid) == os.getpgrp()
    return True

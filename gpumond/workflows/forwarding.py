"""Running a command, and forwarding our signals to it.

It stays in our process group, so it has the terminal and job control as any command does.
"""

import contextlib
import os
import queue
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence

from gpumond.daemon.signals import SignalListener
from gpumond.workflows.starting import start_command

_FORWARDED = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGALRM")
_WAIT_S = 0.5  # for the shell to report a signal
_RECENT_S = 2.0


class SignalForwarder:
    """A runner for one command. It catches signals until closed, so that none kills us first."""

    def __init__(self) -> None:
        self._events: queue.SimpleQueue[int | None] = queue.SimpleQueue()
        self._listener = SignalListener(_signals(), self._events.put)

    def close(self) -> None:
        self._listener.close()

    def stop_waiting(self) -> None:
        """For a command that SIGKILL does not end, as in a driver's call. Safe on any thread."""
        self._events.put(None)

    def run(
        self, command: Sequence[str], environ: Mapping[str, str], on_start: Callable[[int], None]
    ) -> int:
        """Gives its status, which is negative for a signal. Raises OSError if it cannot start.

        `on_start` is given its PID.
        """
        child = start_command(command, environ)
        on_start(child.pid)

        def wait() -> None:
            child.wait()
            self._events.put(None)

        threading.Thread(target=wait, name="gpumond-wait", daemon=True).start()
        with contextlib.closing(_GroupSignals()) as group:
            while (number := self._events.get()) is not None:
                if not (group.received(number) and _is_in_our_group(child)):
                    child.send_signal(number)
        return -signal.SIGKILL if child.returncode is None else child.returncode


class _GroupSignals:
    """A shell in our process group that reports the signals sent to the whole group.

    Ctrl-C and schedulers signal the group. Forwarding those would deliver them twice.
    """

    def __init__(self) -> None:
        self._received_at: dict[int, float] = {}
        self._changed = threading.Condition()
        self._shell: subprocess.Popen[bytes] | None = None
        traps = "".join(f"trap 'echo {n:d}; again=1' {n:d}; " for n in _signals())
        script = traps + 'while again=; read _ || [ "$again" ]; do :; done'  # ends when we do
        with contextlib.suppress(OSError):  # then every signal is forwarded
            pipe = subprocess.PIPE
            self._shell = subprocess.Popen(["/bin/sh", "-c", script], stdin=pipe, stdout=pipe)
            threading.Thread(target=self._listen, args=[self._shell.stdout], daemon=True).start()

    def received(self, number: int) -> bool:
        since = time.monotonic() - _RECENT_S
        with self._changed:
            self._changed.wait_for(lambda: self._received_at.get(number, 0) > since, _WAIT_S)
            return self._received_at.pop(number, 0) > since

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
    """The signals to forward. Ignored ones, as under nohup, stay ignored for the command."""
    numbers = (signal.Signals[name] for name in _FORWARDED)
    return [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]


def _is_in_our_group(child: "subprocess.Popen[bytes]") -> bool:
    with contextlib.suppress(ProcessLookupError):
        return os.getpgid(child.pid) == os.getpgrp()
    return True

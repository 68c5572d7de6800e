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
_WAIT_S = 0.5  # a scheduler may signal a job's processes one by one
_RECENT_S = 2.0
_ANSWER, _ANSWER_S = 0, 10.0  # what the shell says to a line, and how long it may take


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
        with contextlib.closing(_GroupSignals()) as group:
            missed = self._events.qsize()  # they came before there was a command to get them
            child = start_command(command, environ)
            on_start(child.pid)
            threading.Thread(
                target=self._wait, args=[child], name="gpumond-wait", daemon=True
            ).start()
            for order, number in enumerate(iter(self._events.get, None)):
                if not (group.received(number) and order >= missed and _is_in_our_group(child)):
                    child.send_signal(number)
        return -signal.SIGKILL if child.returncode is None else child.returncode

    def _wait(self, child: "subprocess.Popen[bytes]") -> None:
        child.wait()
        self._events.put(None)


class _GroupSignals:
    """A shell in our process group that reports the signals sent to the whole group.

    Ctrl-C and schedulers signal the group. Forwarding those would deliver them twice.
    """

    def __init__(self) -> None:
        self._received_at: dict[int, float] = {}
        self._changed = threading.Condition()
        self._shell: subprocess.Popen[bytes] | None = None
        traps = "".join(f"trap 'echo {n:d}; again=1' {n:d}; " for n in _signals())
        loop = f'while again=; read _ && echo {_ANSWER} || [ "$again" ]; do :; done'  # ends with us
        with contextlib.suppress(OSError):  # then every signal is forwarded
            pipe = subprocess.PIPE
            self._shell = subprocess.Popen(["/bin/sh", "-c", traps + loop], stdin=pipe, stdout=pipe)
            threading.Thread(target=self._listen, args=[self._shell.stdout], daemon=True).start()
        self._catch_up()  # until its traps are set, a signal would end it

    def received(self, number: int) -> bool:
        since = time.monotonic() - _RECENT_S
        if self._take(number, since, _WAIT_S):
            return True
        self._catch_up()
        return self._take(number, since, 0)

    def close(self) -> None:
        if self._shell:
            self._shell.kill()
            self._shell.wait()

    def _catch_up(self) -> None:
        """Waits until the shell has said all that it knows, which takes long on a busy machine."""
        if self._shell and self._shell.stdin:
            asked_at = time.monotonic()
            with contextlib.suppress(BrokenPipeError):
                os.write(self._shell.stdin.fileno(), b"\n")
                self._take(_ANSWER, asked_at, _ANSWER_S)

    def _take(self, number: int, since: float, timeout_s: float) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._received_at.get(number, 0) >= since, timeout_s)
            return self._received_at.pop(number, 0) >= since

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

"""The daemon's child processes: none outlives it, and only a few may be stuck in the driver."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from gpumond.model.errors import DriverError

Child = subprocess.Popen[bytes]

MAX_CHILDREN = 6

# Has the kernel kill the program when the thread that started it ends, even by `kill -9`.
# It runs in an interpreter of its own because `preexec_fn` is not safe among threads.
_TIE_TO_PARENT = """\
import ctypes, os, signal, sys
ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG
if os.getppid() == int(sys.argv[1]):
    os.execv(sys.argv[2], sys.argv[2:])
"""


class Children:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._children: list[Child] = []
        self._closed = False

    def spawn(
        self,
        command: Sequence[str],
        *,
        env: Mapping[str, str] | None = None,
        interactive: bool = False,
    ) -> Child:
        """Start `command` with its output on a pipe and, if `interactive`, its input too.

        It dies with the calling thread, and a Ctrl-C at the terminal does not reach it.
        """
        if sys.platform == "linux":
            command = [sys.executable, "-Sc", _TIE_TO_PARENT, str(os.getpid()), *command]
        with self._lock:
            if self._closed:
                raise DriverError("the daemon is stopping")
            if len(self._alive()) >= MAX_CHILDREN:
                raise DriverError(f"{MAX_CHILDREN} earlier processes are stuck in the driver")
            try:
                child = subprocess.Popen(
                    command,
                    stdin=subprocess.PIPE if interactive else subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL if interactive else subprocess.STDOUT,
                    cwd="/",
                    env=env,
                    start_new_session=True,
                )
            except OSError as error:
                raise DriverError(f"cannot start a process: {error}") from error
            self._children.append(child)
            return child

    def pids(self) -> list[int]:
        with self._lock:
            return [child.pid for child in self._alive()]

    def close(self, timeout_s: float) -> None:
        """Kill them all, and start no more."""
        deadline = time.monotonic() + timeout_s
        with self._lock:
            self._closed = True
            children = self._alive()
        for child in children:
            kill(child, 0)
        for child in children:
            kill(child, deadline - time.monotonic())

    def _alive(self) -> list[Child]:
        self._children = [child for child in self._children if child.poll() is None]
        return self._children


def python_environment() -> dict[str, str]:
    """Has a helper import the same gpumond and the same libraries that we would."""
    ours = Path(__file__).parents[2]
    paths = [*map(os.path.abspath, filter(None, sys.path)), str(ours)]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}


def kill(child: Child, timeout_s: float = 0.05) -> None:
    """Kill `child` and what it started. One that hangs in the driver may not die at once."""
    if child.poll() is None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGKILL)
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(timeout_s)


def describe_exit(child: Child) -> str:
    """How a child ended after closing its output, such as "exited with status 1"."""
    try:
        code = child.wait(1)
    except subprocess.TimeoutExpired:
        return "stopped writing"
    if code >= 0:
        return f"exited with status {code}"
    return f"was killed by signal {-code} ({signal.strsignal(-code)})"

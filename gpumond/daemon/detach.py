"""Going into the background once the daemon works."""

import os
import signal
from pathlib import Path

from gpumond.daemon.signals import SignalListener
from gpumond.logs.directories import make_directory
from gpumond.logs.layout import STATE

_MAX_LOG_BYTES = 10 << 20


def message_log(logdir: Path) -> Path:
    return logdir / STATE / "daemon.log"


class Detacher:
    """The fork into the background. Create it before any thread: the constructor forks.

    The parent never returns. It exits 0 when the child calls `succeed`, or else with the child's
    status. Until then the child keeps the terminal, so it can print its own errors.
    """

    def __init__(self, logdir: Path) -> None:
        self.succeeded = False
        self._logdir = logdir
        reader, self._writer = os.pipe()
        if child := os.fork():
            os.close(self._writer)
            os._exit(_await_child(child, reader))
        os.close(reader)
        os.setsid()
        os.chdir("/")

    def succeed(self) -> None:
        for descriptor in (0, 1, 2):
            nothing = os.open(os.devnull, os.O_RDWR)
            os.dup2(nothing, descriptor)
            os.close(nothing)
        self.succeeded = True
        os.write(self._writer, b"!")
        os.close(self._writer)

    def log(self, line: str) -> None:
        """Opened for each line, so that a deleted log comes back. A full one becomes `.old`."""
        make_directory(self._logdir, STATE)
        path = message_log(self._logdir)
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW
        with open(os.open(path, flags, 0o644), "ab") as file:
            file.write(f"{line}\n".encode(errors="replace"))
            full = file.tell() > _MAX_LOG_BYTES
        if full:
            path.replace(path.with_suffix(".old"))


def _await_child(child: int, reader: int) -> int:
    SignalListener([signal.SIGINT, signal.SIGTERM], lambda _: os.kill(child, signal.SIGTERM))
    if os.read(reader, 1):
        return 0
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return code if code > 0 else 1

"""`.gpumond/` in the log directory: the lock that admits one daemon, and its status."""

import contextlib
import fcntl
import os
import stat
import time
from pathlib import Path

from gpumond.daemon.pids import is_on_another_machine, is_running
from gpumond.logs.directories import make_directory
from gpumond.logs.layout import STATE
from gpumond.model.errors import GpumondError
from gpumond.model.status import Status
from gpumond.model.text import printable
from gpumond.sources import forks

_STALE_AFTER_S = 20.0  # a daemon rewrites its status every few seconds
_MAX_STATUS_BYTES = 16 << 20


class AlreadyRunningError(GpumondError):
    """Another daemon holds the log directory."""


class LogdirLock:
    """A file lock. The kernel frees it when its holder dies, so it is never stale."""

    def __init__(self, logdir: Path) -> None:
        self._logdir = logdir
        self._path = logdir / STATE / "lock"
        self._descriptor: int | None = None

    def hold(self) -> None:
        """Take the lock, or take it again if its file has been deleted."""
        if self.is_held():
            return
        self.release()
        make_directory(self._logdir, STATE)
        # Whoever can open the file can lock it, and so keep the daemon from starting.
        descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        self._descriptor = descriptor
        forks.keep_from_forks(descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.release()
            raise already_running(self._logdir) from None
        except OSError:
            # Some cluster file systems have no locks. There, the status has to serve as one.
            if read_live_status(self._logdir):
                self.release()
                raise already_running(self._logdir) from None

    def is_held(self) -> bool:
        if self._descriptor is None:
            return False
        try:
            return os.path.samestat(os.fstat(self._descriptor), self._path.lstat())
        except FileNotFoundError:
            return False

    def release(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            forks.forget(descriptor)
            os.close(descriptor)


def refuse_if_taken(logdir: Path) -> None:
    """An early check that creates no file. If it cannot tell, taking the lock decides later."""
    status = read_live_status(logdir)
    if status and (is_running(status) or is_on_another_machine(status)):
        raise already_running(logdir)


def already_running(logdir: Path) -> AlreadyRunningError:
    status = read_live_status(logdir)
    who = ""
    if status and status.daemon:
        who = f" (PID {status.daemon.pid} on {printable(status.host)})"
    return AlreadyRunningError(
        f"Another gpumond{who} is already writing to {logdir}. Stop it, or change --logdir."
    )


def status_path(logdir: Path) -> Path:
    return logdir / STATE / "status.json"


def write_status(logdir: Path, status: Status) -> None:
    """Readers see the old status or the new, never a part."""
    path = status_path(logdir)
    draft = path.with_suffix(".new")
    draft.unlink(missing_ok=True)
    try:
        with open(draft, "x", opener=lambda name, flags: os.open(name, flags, 0o644)) as file:
            file.write(status.to_json())
        draft.replace(path)
    except OSError:
        draft.unlink(missing_ok=True)
        raise


def read_status(logdir: Path) -> tuple[Status, int] | None:
    """The last status written, however old, and the ID of the user who wrote it."""
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    path = status_path(logdir)
    with contextlib.suppress(OSError, ValueError), open(os.open(path, flags), "rb") as file:
        info = os.fstat(file.fileno())
        if stat.S_ISREG(info.st_mode):
            return Status.from_json(file.read(_MAX_STATUS_BYTES)), info.st_uid
    return None


def read_live_status(logdir: Path) -> Status | None:
    """The status of a daemon that is running now, here or on another host."""
    status, _ = read_status(logdir) or (None, None)
    if not status or not status.daemon or abs(time.time() - status.wall_time) > _STALE_AFTER_S:
        return None
    return None if is_running(status) is False else status

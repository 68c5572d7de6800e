"""`.gpumond/` in the log directory: the lock, the status, and whether their daemon still runs."""

import contextlib
import fcntl
import os
import stat
import time
from pathlib import Path

import psutil

from gpumond.logs.disk.directories import make_directory
from gpumond.logs.layout import STATE, host_name
from gpumond.model.errors import GpumondError
from gpumond.model.printing.text import printable
from gpumond.model.status import ProcessIdentity, Status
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


def own_identity() -> ProcessIdentity:
    return ProcessIdentity(_boot_id(), _pid_namespace(), start_ticks(os.getpid()))


def start_ticks(pid: int) -> int | None:
    """A live process's start time in ticks since boot, which setting the clock does not change."""
    try:
        after_name = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        return None if after_name[0] == b"Z" else int(after_name[19])
    except (OSError, IndexError):
        return None


def is_running(status: Status) -> bool | None:
    """None where we cannot tell: on another host, in another container, or hidden from us."""
    assert status.daemon
    pid, identity = status.daemon.pid, status.daemon.identity
    # In a system container, sandboxed services see another boot ID than everyone else does.
    this_boot = identity.boot_id == _boot_id() or (
        status.host == host_name() and status.wall_time > psutil.boot_time()
    )
    if not this_boot or identity.pid_namespace != _pid_namespace():
        return None
    if os.path.exists(f"/proc/{pid}/stat"):
        return identity.start_ticks is not None and start_ticks(pid) == identity.start_ticks
    return None if psutil.pid_exists(pid) else False


def is_on_another_machine(status: Status) -> bool:
    """A container has a host name of its own, but shares our boot."""
    assert status.daemon
    return status.host != host_name() and status.daemon.identity.boot_id != _boot_id()


def _boot_id() -> str:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return host_name()


def _pid_namespace() -> int | None:
    try:
        return os.stat("/proc/self/ns/pid").st_ino
    except OSError:
        return None

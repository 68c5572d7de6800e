"""Maintaining the log directory. It has its own thread, because a disk can stall."""

import contextlib
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path

from gpumond.daemon import state
from gpumond.daemon.settings import DaemonSettings
from gpumond.logs.disk.directories import make_directory
from gpumond.logs.layout import JOBS
from gpumond.logs.retention import Retention
from gpumond.model.errors import GpumondError
from gpumond.model.faults import Faults
from gpumond.model.status import Status
from gpumond.sources.schedule import RateLimiter

_PERIOD_S = 6.0  # longer than the default interval, so that normally only samples wake the thread
_STATUS_S = 3.0
_PUBLISH_TIMEOUT_S = 0.5
_RETENTION_S = 30.0


class Maintenance:
    """A thread that holds the lock, writes the status, shares `jobs/` and deletes old logs."""

    def __init__(
        self,
        logdir: Path,
        settings: DaemonSettings,
        faults: Faults,
        status: Callable[[], Status],
        on_lock_lost: Callable[[Exception], None],
    ) -> None:
        self._logdir = logdir
        self._share_jobs = settings.share_jobs
        self._retention = Retention(settings.keep_s, settings.max_bytes)
        self._retention_limiter = RateLimiter(_RETENTION_S)
        self._status_limiter = RateLimiter(_STATUS_S)
        self._faults = faults
        self._status = status
        self._on_lock_lost = on_lock_lost
        self._lock = state.LogdirLock(logdir)
        try:
            self._lock.hold()
        except OSError as error:
            if state.read_live_status(logdir):  # another user's daemon: we may not open its lock
                raise state.already_running(logdir) from None
            cause = f"{error.strerror} ({error.filename})"
            raise GpumondError(f"Cannot write logs to {logdir}: {cause}.") from None
        self._published = threading.Event()
        self._closing = False
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._run, name="gpumond-chores", daemon=True)
        self._thread.start()

    def status_changed(self) -> None:
        if self._status_limiter.is_due():
            self._wake.set()

    def publish_now(self) -> None:
        """Write the status now, so that `status` works as soon as `start --detach` returns."""
        self._published = published = threading.Event()
        self._wake.set()
        published.wait(_PUBLISH_TIMEOUT_S)

    def close(self, timeout_s: float) -> None:
        self._closing = True
        self._wake.set()
        self._thread.join(timeout_s)

    def _run(self) -> None:
        try:
            while not self._closing:
                self._run_tasks()
                self._wake.wait(_PERIOD_S)
                self._wake.clear()
        except state.AlreadyRunningError as error:  # it started while our lock file was deleted
            self._on_lock_lost(error)
        finally:
            with contextlib.suppress(OSError):
                if self._lock.is_held():
                    state.status_path(self._logdir).unlink()
            self._lock.release()

    def _run_tasks(self) -> None:
        published = self._published
        self._try("write the status", self._write_status)
        if self._share_jobs:
            self._try("open jobs/ to all users", self._open_jobs)
        published.set()
        if self._retention and self._retention_limiter.is_due():
            self._try("delete old logs", lambda: self._retention.apply(self._logdir, time.time()))

    def _try(self, name: str, work: Callable[[], None]) -> None:
        try:
            work()
        except OSError as error:
            self._faults.begin(name, f"Cannot {name} in {self._logdir}: {error.strerror}.")
        else:
            self._faults.clear(name, f"Can {name} again.")

    def _write_status(self) -> None:
        self._lock.hold()
        state.write_status(self._logdir, self._status())

    def _open_jobs(self) -> None:
        """Sticky, like /tmp: anyone may add a job, and only its owner may remove it."""
        path = make_directory(self._logdir, JOBS)
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            if os.fstat(descriptor).st_mode & 0o1777 != 0o1777:
                os.fchmod(descriptor, 0o1777)
        finally:
            os.close(descriptor)

"""Where `gpumond status` gets its figures."""

import dataclasses
import os
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from gpumond.daemon.settings import DaemonSettings, from_environment, parse_settings
from gpumond.daemon.state import is_running, read_live_status, read_status
from gpumond.logs.layout import DEFAULT_LOGDIR, JOBS, host_name, resolve_logdir
from gpumond.logs.live.scanner import JobScanner
from gpumond.model.errors import GpumondError, NoDriverError
from gpumond.model.health.job_status import JobListing
from gpumond.model.printing.units import clock
from gpumond.model.status import Status
from gpumond.sources.schedule import RateLimiter

if TYPE_CHECKING:
    from gpumond.daemon.monitor import BackgroundDaemon

SERVICE_LOGDIR = Path("/var/lib/gpumond")

_RETRY_DRIVER_S = 30.0
_SEARCH_S = 3.0
_SLOW_DISK_S = 8.0


class _JobReading:
    """Reads the jobs on a thread, and gives up waiting for a disk that stalls."""

    def __init__(self, logdirs: Sequence[Path]) -> None:
        distinct = {os.path.realpath(logdir): logdir for logdir in logdirs}.values()
        self._scanners = [JobScanner(logdir, _SEARCH_S) for logdir in distinct]
        self._thread: threading.Thread | None = None
        self._listing: JobListing | None = None

    def begin(self) -> None:
        if self._thread is None or not self._thread.is_alive():
            self._listing = None
            self._thread = threading.Thread(target=self._scan, name="gpumond-jobs", daemon=True)
            self._thread.start()

    def result(self) -> JobListing:
        assert self._thread
        self._thread.join(_SLOW_DISK_S)
        slow = f"The jobs' logs could not be read in {_SLOW_DISK_S:g} s. Is the disk stalled?"
        return self._listing or JobListing(faults=[slow], is_read=False)

    def _scan(self) -> None:
        listings = [scanner.scan() for scanner in self._scanners]
        self._listing = JobListing(
            [job for listing in listings for job in listing.jobs],
            [fault for listing in listings for fault in listing.faults],
        )


class StatusReader:
    """A source of Status: the daemon of `logdir`, the system's daemon, or else a direct reading."""

    def __init__(self, logdir: Path) -> None:
        is_default = logdir.name == DEFAULT_LOGDIR and logdir == resolve_logdir(DEFAULT_LOGDIR)
        self._logdirs = [logdir, SERVICE_LOGDIR] if is_default else [logdir]
        self._direct: BackgroundDaemon | None = None
        self._no_driver: NoDriverError | None = None
        self._driver_retries = RateLimiter(_RETRY_DRIVER_S)
        self._jobs = _JobReading(self._logdirs)

    def read(self) -> Status:
        """The jobs always come from their logs, which are read while the GPUs are."""
        self._jobs.begin()
        status = self._read_gpus()
        listing = self._jobs.result()
        faults = list(dict.fromkeys([*status.faults, *listing.faults]))
        return dataclasses.replace(status, jobs=listing.jobs, faults=faults)

    def _read_gpus(self) -> Status:
        status = next(filter(None, map(read_live_status, self._logdirs)), None)
        if status:
            self.close()
            return status
        status = self._read_if_there_is_a_driver()
        stale = [fault for fault in map(_stale_status_fault, self._logdirs) if fault]
        return dataclasses.replace(status, faults=[*stale, *status.faults])

    def free_gpus(self) -> list[str]:
        """UUIDs, since CUDA and nvidia-smi may number the GPUs differently.

        A daemon may watch only some GPUs, and its figures may be an hour old, so it is asked
        only about another host. MIG instances come only if no whole card is free, since CUDA
        hides every card from a process that can see an instance.
        """
        status = read_live_status(self._logdirs[0])
        if status is None or status.host == host_name():
            status = self._read_directly()
        free = [gpu.gpu for gpu in status.gpus if gpu.free]
        if not free:
            raise GpumondError("No GPU is free.")
        cards = [gpu for gpu in free if not gpu.instance]
        return [gpu.uuid for gpu in cards or free if gpu.uuid]

    def _read_if_there_is_a_driver(self) -> Status:
        """Jobs can be shown without one, as on a login node."""
        if self._driver_retries.is_due() or self._no_driver is None:
            try:
                status, self._no_driver = self._read_directly(), None
                return status
            except NoDriverError as error:
                if not any(os.path.isdir(logdir / JOBS) for logdir in self._logdirs):
                    raise
                self._no_driver = error
        return Status(host_name(), time.time(), None, None, [], [], [str(self._no_driver)])

    def _read_directly(self) -> Status:
        if self._direct is None:
            from gpumond.daemon.monitor import BackgroundDaemon  # slow to import

            source = parse_settings(from_environment("source")).source
            settings = DaemonSettings(logdir=None, interval_s=1.0, source=source, alerts=())
            self._direct = BackgroundDaemon(settings, say=lambda message: None)
        return self._direct.status()

    def close(self) -> None:
        if self._direct:
            self._direct.stop()
            self._direct = None


def _stale_status_fault(logdir: Path) -> str | None:
    status, _ = read_status(logdir) or (None, None)
    if not (status and status.daemon and is_running(status)):
        return None
    since = clock(status.wall_time)
    return f"Daemon {status.daemon.pid} runs, but has written no status to {logdir} since {since}."

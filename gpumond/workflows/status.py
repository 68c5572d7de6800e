"""Where `gpumond status` gets its figures."""

import dataclasses
from pathlib import Path

from gpumond.daemon.monitor import BackgroundDaemon
from gpumond.daemon.pids import is_running
from gpumond.daemon.settings import DaemonSettings, from_environment, resolve_settings
from gpumond.daemon.state import read_live_status, read_status
from gpumond.logs.layout import DEFAULT_LOGDIR, host_name, resolve_logdir
from gpumond.model.errors import GpumondError
from gpumond.model.status import Status
from gpumond.model.units import clock

SERVICE_LOGDIR = Path("/var/lib/gpumond")


class StatusReader:
    """Reads the daemon of `logdir`, or the system's, or else the GPUs themselves."""

    def __init__(self, logdir: Path) -> None:
        is_default = logdir.name == DEFAULT_LOGDIR and logdir == resolve_logdir(DEFAULT_LOGDIR)
        self._logdirs = [logdir, SERVICE_LOGDIR] if is_default else [logdir]
        self._direct: BackgroundDaemon | None = None

    def read(self) -> Status:
        status = next(filter(None, map(read_live_status, self._logdirs)), None)
        if status:
            self._stop_direct()
            return status
        status = self._read_directly()
        stale = [fault for fault in map(_stale_status_fault, self._logdirs) if fault]
        return dataclasses.replace(status, faults=[*stale, *status.faults])

    def free_gpus(self) -> list[str]:
        """UUIDs, since CUDA may number the GPUs otherwise than nvidia-smi does.

        A daemon may watch only some GPUs, and its figures may be an hour old, so it is asked
        only about another host.
        """
        status = read_live_status(self._logdirs[0])
        if status is None or status.host == host_name():
            status = self._read_directly()
        free = [gpu.gpu.uuid for gpu in status.gpus if gpu.free and gpu.gpu.uuid]
        if not free:
            raise GpumondError("No GPU is free.")
        return free

    def __enter__(self) -> "StatusReader":
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop_direct()

    def _read_directly(self) -> Status:
        if self._direct is None:
            source = resolve_settings(from_environment("source")).source
            settings = DaemonSettings(logdir=None, interval_s=1.0, source=source, alerts=())
            self._direct = BackgroundDaemon(settings, say=lambda message: None)
        return self._direct.status()

    def _stop_direct(self) -> None:
        if self._direct:
            self._direct.stop()
            self._direct = None


def _stale_status_fault(logdir: Path) -> str | None:
    status, _ = read_status(logdir) or (None, None)
    if not (status and status.daemon and is_running(status)):
        return None
    since = clock(status.wall_time)
    return f"Daemon {status.daemon.pid} runs, but has written no status to {logdir} since {since}."

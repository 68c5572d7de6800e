"""Where `gpumond status` gets its figures."""

import dataclasses
from pathlib import Path

from gpumond.daemon.monitor import BackgroundDaemon
from gpumond.daemon.settings import DaemonSettings, from_environment, parse_settings
from gpumond.daemon.state import is_running, read_live_status, read_status
from gpumond.logs.layout import DEFAULT_LOGDIR, host_name, resolve_logdir
from gpumond.model.errors import GpumondError
from gpumond.model.status import Status
from gpumond.model.units import clock

SERVICE_LOGDIR = Path("/var/lib/gpumond")


class StatusReader:
    """A source of Status: the daemon of `logdir`, the system's daemon, or else a direct reading."""

    def __init__(self, logdir: Path) -> None:
        is_default = logdir.name == DEFAULT_LOGDIR and logdir == resolve_logdir(DEFAULT_LOGDIR)
        self._logdirs = [logdir, SERVICE_LOGDIR] if is_default else [logdir]
        self._direct: BackgroundDaemon | None = None

    def read(self) -> Status:
        status = next(filter(None, map(read_live_status, self._logdirs)), None)
        if status:
            self.close()
            return status
        status = self._read_directly()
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

    def _read_directly(self) -> Status:
        if self._direct is None:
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

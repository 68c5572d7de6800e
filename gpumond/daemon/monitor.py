"""The daemon inside a program."""

import atexit
import dataclasses
import os
import sys
import threading
from collections.abc import Iterable
from pathlib import Path
from types import EllipsisType

from gpumond.daemon.core import Daemon, Observer
from gpumond.daemon.settings import DaemonSettings, RawSetting, from_environment, parse_settings
from gpumond.model.faults import Say
from gpumond.model.status import Status
from gpumond.sinks.console import ConsoleSink
from gpumond.sinks.printer import Printer
from gpumond.sinks.sink import Sink

_STOP_TIMEOUT_S = 5.0


class BackgroundDaemon(Observer):
    """A Daemon on a thread. The constructor waits for its first samples, or raises its error."""

    def __init__(self, settings: DaemonSettings, say: Say, sinks: Iterable[Sink] = ()) -> None:
        self._say = say
        self._started = threading.Event()
        self._error: Exception | None = None
        self._daemon = Daemon(settings, say, sinks=list(sinks), observer=self, embedded=True)
        self._thread = threading.Thread(target=self._run, name="gpumond", daemon=True)
        self._thread.start()
        try:
            self._started.wait()
        except BaseException:
            self.stop()
            raise
        if self._error:
            raise self._error

    def ready(self) -> None:
        self._started.set()

    def status(self) -> Status:
        return self._daemon.status()

    def stop(self) -> None:
        self._daemon.stop()
        self._thread.join(_STOP_TIMEOUT_S)

    def _run(self) -> None:
        try:
            self._daemon.run()
        except Exception as error:  # noqa: BLE001 - no fault of ours may reach the program
            if self._started.is_set():
                self._say(f"Monitoring has stopped: {error}")
            else:
                self._error = error
        finally:
            self._started.set()


class GPUMonitor:
    """A monitor that samples GPUs in the background, as `gpumond start` does.

    Arguments take what the flags of the same names take, and numbers and lists too. One that is
    left out comes from its `GPUMOND_*` variable, else from the flag's default.
    With `logdir=None`, samples are printed and nothing is written.
    """

    def __init__(
        self,
        logdir: str | os.PathLike[str] | EllipsisType | None = ...,
        gpus: str | int | Iterable[str | int] | None = None,
        interval: float | str | None = None,
        start_now: bool = True,
        *,
        source: str | None = None,
    ) -> None:
        arguments = {"logdir": logdir, "gpus": gpus, "interval": interval, "source": source}
        raw = (RawSetting(k, v, k) for k, v in arguments.items() if v is not None and v is not ...)
        settings = parse_settings(from_environment(*arguments), raw)
        if logdir is None:
            settings = dataclasses.replace(settings, logdir=None)
        self._settings = dataclasses.replace(settings, alerts=())
        self._say = Printer(lambda line: print(f"gpumond: {line}", file=sys.stderr, flush=True))
        self._lock = threading.RLock()
        self._running: BackgroundDaemon | None = None
        self._pid = os.getpid()
        if start_now:
            self.start()

    @property
    def logdir(self) -> Path | None:
        """Where it writes, as an absolute path."""
        return self._settings.logdir

    def start(self) -> None:
        """Begin, if not running, and wait for the first sample. Raises GpumondError."""
        with self._lock:
            if self._running is None or self._pid != os.getpid():
                console = ConsoleSink(Printer(lambda line: print(line, flush=True)))
                sinks = [] if self.logdir else [console]
                self._running = BackgroundDaemon(self._settings, self._say, sinks)
                self._pid = os.getpid()
                atexit.register(self.stop)

    def stop(self) -> None:
        """Log the part of an interval that has passed, and end. It can be started again."""
        if self._pid != os.getpid():
            return  # a forked child has only a copy of the monitor
        with self._lock:
            running, self._running = self._running, None
            if running:
                running.stop()
                self._say.flush(1.0)
                atexit.unregister(self.stop)

    def __enter__(self) -> "GPUMonitor":
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

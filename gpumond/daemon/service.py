"""The daemon as a process of its own: signals, the terminal, systemd and detaching."""

import os
import shlex
import signal
import time

from gpumond.daemon.core import Daemon, Observer
from gpumond.daemon.detach import Detacher, message_log
from gpumond.daemon.settings import DaemonSettings
from gpumond.daemon.signals import SignalListener
from gpumond.daemon.supervisor import Connected
from gpumond.daemon.systemd import SystemdNotifier
from gpumond.model.samples import SOURCE_TITLES
from gpumond.model.text import counted, printable
from gpumond.model.units import clock, exact_seconds
from gpumond.sinks.console import ConsoleSink
from gpumond.sinks.printer import Printer

_FLUSH_S = 0.05


class Service(Observer):
    def __init__(self, settings: DaemonSettings) -> None:
        assert settings.logdir
        _fill_standard_descriptors()
        self._settings = settings
        self._logdir = settings.logdir
        self._detacher = Detacher(self._logdir) if settings.detach else None
        self._notifier = SystemdNotifier()
        self._out = Printer(lambda line: self._write(1, line))
        self._err = Printer(lambda line: self._write(2, f"gpumond: {line}"))

    def run(self) -> None:
        sinks = [ConsoleSink(self._out)] if self._settings.console else []
        daemon = Daemon(self._settings, self._err, sinks=sinks, observer=self)
        signals = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
            signals.append(signal.SIGHUP)
        SignalListener(signals, lambda _: daemon.stop())  # kept: a second signal must not kill us
        try:
            daemon.run()
        except Exception as error:
            if self._detacher and self._detacher.succeeded:
                self._err(f"Stopped: {error}")
            raise
        finally:
            self._notifier.send("STOPPING=1")
            self._flush(_FLUSH_S)

    def watching(self, connection: Connected) -> None:
        count, interval_s = len(connection.gpus), self._settings.interval_s
        what = f"{counted(count, 'GPU')} every {exact_seconds(interval_s)}"
        self._out(f"Watching {what} through {SOURCE_TITLES[connection.source]}:")
        for gpu in connection.gpus:
            title = f"{gpu.name or 'unnamed'}  {gpu.uuid}" if gpu.uuid else "does not answer"
            self._out(f"  GPU {gpu.index}  {printable(title)}")
        self._out(f"Writing to {printable(str(self._logdir))}")
        self._out(f"View with: tensorboard --logdir {self._quoted_logdir()}")
        self._notifier.send(f"STATUS=Watching {what}")

    def serving(self, metrics_url: str) -> None:
        self._out(f"Serving Prometheus at {metrics_url}")

    def ready(self) -> None:
        if self._settings.webhook:
            self._out("Posting alerts to the webhook")
        self._notifier.send("READY=1")
        if self._detacher:
            log = printable(str(message_log(self._logdir)))
            self._out(f"Running in the background as PID {os.getpid()}; messages go to {log}")
            self._out(f"Stop with: gpumond stop --logdir {self._quoted_logdir()}")
            self._flush(5.0)
            self._detacher.succeed()
            self._out(f"Started as PID {os.getpid()}.")

    def progress(self) -> None:
        self._notifier.feed_watchdog()

    def _quoted_logdir(self) -> str:
        return printable(shlex.quote(str(self._logdir)))

    def _flush(self, timeout_s: float) -> None:
        self._out.flush(timeout_s)
        self._err.flush(timeout_s)

    def _write(self, descriptor: int, line: str) -> None:
        """Bypasses sys.stdout: a thread blocked there holds a lock that would delay our exit."""
        if self._detacher and self._detacher.succeeded:
            self._detacher.log(f"{clock(time.time())} {line}")
            return
        data = f"{line}\n".encode(errors="replace")
        while data:
            data = data[os.write(descriptor, data) :]


def _fill_standard_descriptors() -> None:
    """Open /dev/null on any of 0-2 that is closed, so that no pipe of ours gets that number."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)

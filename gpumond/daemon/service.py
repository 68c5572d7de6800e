"""The daemon as a process of its own: signals, the terminal, systemd and detaching."""

import os
import shlex
import signal
import time
from pathlib import Path

from gpumond.daemon.core import Daemon, Observer
from gpumond.daemon.settings import DaemonSettings
from gpumond.daemon.signals import SignalListener
from gpumond.daemon.supervisor import Connected
from gpumond.daemon.systemd import SystemdNotifier
from gpumond.logs.disk.directories import make_directory
from gpumond.logs.layout import STATE
from gpumond.model.printing.text import counted, how_to_view, printable
from gpumond.model.printing.units import clock, exact_seconds
from gpumond.model.samples import SOURCE_TITLES
from gpumond.sinks.console import ConsoleSink
from gpumond.sinks.printer import Printer

_FLUSH_S = 0.05
_MAX_LOG_BYTES = 10 << 20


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
            self._out(f"  GPU {gpu.label}  {printable(title)}")
        self._out(f"Writing to {printable(str(self._logdir))}")
        for line in how_to_view(self._quoted_logdir()):
            self._out(line)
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

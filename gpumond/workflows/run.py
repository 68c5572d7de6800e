"""`gpumond run`: a command, a daemon for as long as it lives, and then the report."""

import contextlib
import dataclasses
import os
import shlex
import shutil
import signal
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath
from typing import NoReturn

from gpumond.daemon.monitor import BackgroundDaemon
from gpumond.daemon.selection import CudaVisible
from gpumond.daemon.settings import DaemonSettings, from_environment, from_flags, parse_settings
from gpumond.logs.commands import log_command
from gpumond.logs.disk.directories import check_writable
from gpumond.logs.jobs import job_directory, make_new
from gpumond.logs.layout import COMMAND_RUN, host_name
from gpumond.logs.reader import find_runs
from gpumond.model.errors import GpumondError, NoDriverError
from gpumond.model.points import Ending
from gpumond.model.printing.text import how_to_view, printable
from gpumond.sinks.printer import Printer
from gpumond.startup.sitecustomize import is_wanted
from gpumond.workflows.forwarding import SignalForwarder
from gpumond.workflows.hang_watch import HangWatch
from gpumond.workflows.hooking import hooking_python
from gpumond.workflows.oom_kills import noting_oom_kills

_HEAD_START_S = 5.0  # the longest wait for the monitor, which normally starts in about 1 s
_FLUSH_S = 1.0
_NOT_FOUND, _CANNOT_EXECUTE = 127, 126  # the exit statuses that shells use
_HUNG = 124  # as timeout(1) exits
_TIMER_HINT = (
    "No PyTorch loop was seen. Time it with gpumond.client, and leave its logdir to "
    "GPUMOND_LOGDIR, which `run` sets."
)


def settings_for(flags: Mapping[str, object]) -> DaemonSettings:
    """Ignores ports, webhooks and retention in the environment: they are meant for a service."""
    variables = from_environment("logdir", "interval", "source", "gpm")
    settings = parse_settings(from_flags({"interval": 1}), variables, from_flags(flags))
    return dataclasses.replace(settings, gpus=CudaVisible.from_environ(os.environ), alerts=())


class _Monitoring:
    """The command's daemon. It starts on a thread, so a hung disk or driver cannot block it."""

    def __init__(self, settings: DaemonSettings, name: str, say: Printer) -> None:
        self.directory: Path | None = None
        self._daemon: BackgroundDaemon | None = None
        self._say = say
        starting = threading.Thread(target=self._start, args=(settings, name), daemon=True)
        starting.start()
        starting.join(_HEAD_START_S)
        if starting.is_alive():
            say("The monitor is slow to start. The command goes ahead.")

    def stop(self) -> None:
        if self._daemon:
            self._daemon.stop()

    def _start(self, settings: DaemonSettings, name: str) -> None:
        assert settings.logdir
        try:
            check_writable(settings.logdir / job_directory(name))
            self.directory = settings.logdir / make_new(settings.logdir, job_directory(name))[0]
            log_command(self.directory, None, self._say)
            own = dataclasses.replace(settings, logdir=self.directory)
            self._daemon = BackgroundDaemon(own, self._say)
        except Exception as error:  # noqa: BLE001 - no fault of ours stops the command
            why = error.why if isinstance(error, NoDriverError) else error
            self._say(printable(f"No GPU is monitored. {why}"))


def run_monitored(
    command: Sequence[str],
    settings: DaemonSettings,
    *,
    auto: bool = True,
    stop_on_hang: bool = False,
) -> NoReturn:
    """Run the command, print the report, and exit with the command's status, or 124 if it hung."""
    if sys.stderr is None:  # it is closed, and print() would write to the command's stdout
        sys.stderr = open(os.devnull, "w")  # noqa: SIM115
    say = Printer(lambda line: print(f"gpumond: {line}", file=sys.stderr, flush=True))
    monitoring = _Monitoring(settings, _directory_name(command), say)
    directory = monitoring.directory
    environ = dict(os.environ)
    if directory:
        environ["GPUMOND_LOGDIR"] = str(directory)
    say.flush(_FLUSH_S)
    with contextlib.closing(SignalForwarder()) as forwarder, contextlib.ExitStack() as stack:
        if directory:
            stack.enter_context(noting_oom_kills(directory, say))
        if not auto:
            environ["GPUMOND_AUTO"] = "0"
        elif directory and is_wanted():
            environ |= stack.enter_context(hooking_python(say))
        hangs = HangWatch(directory, say, stop_on_hang, on_stopped=forwarder.stop_waiting)
        try:
            with contextlib.closing(hangs):
                status = forwarder.run(command, environ | hangs.variables, hangs.start)
            has_run = True
        except OSError as error:
            say(printable(_why_not_run(command, error)))
            has_run = False
            status = _NOT_FOUND if isinstance(error, FileNotFoundError) else _CANNOT_EXECUTE
        if hangs.has_stopped:
            status = _HUNG
        monitoring.stop()
    with contextlib.suppress(KeyboardInterrupt):
        if directory:
            _finish(directory, _error_of(status), has_run, say)
        say.flush(_FLUSH_S)
    if status == -signal.SIGINT:  # a shell loop stops on Ctrl-C only if SIGINT kills us too
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
    sys.exit(status if status >= 0 else 128 - status)


def _directory_name(command: Sequence[str]) -> str:
    program = PurePath(next((word for word in command if word.endswith(".py")), command[0])).stem
    stamp = time.strftime("%Y%m%d-%H%M%S", time.gmtime())
    return f"{stamp}-{program[:40]}-{os.getpid()}@{host_name()}"


def _why_not_run(command: Sequence[str], error: OSError) -> str:
    if command[0].endswith(".py") and os.path.isfile(command[0]):
        return f"Cannot run {command[0]!r} by itself. Give `-- python {shlex.join(command)}`."
    return f"Cannot run {command[0]!r}: {error.strerror}."


def _error_of(status: int) -> str | None:
    if status < 0:
        return f"signal {-status} ({signal.strsignal(-status)})"
    return f"status {status}" if status else None


def _finish(directory: Path, error: str | None, has_run: bool, say: Printer) -> None:
    """A failure is always logged, or a later report would take an earlier job for the latest."""
    has_logs = any(run != directory / COMMAND_RUN for run in find_runs(directory))
    if has_logs or error:
        log_command(directory, Ending(error), say)
    else:
        with contextlib.suppress(OSError):
            shutil.rmtree(directory / COMMAND_RUN, ignore_errors=True)
            directory.rmdir()
    if has_run and has_logs:
        say.flush(_FLUSH_S)
        _print_report(directory, error, say)
    elif has_run and error:
        say(f"The command ended with {error} before anything was logged, so there is no report.")
    elif has_run:
        say(f"Nothing was logged here, so there is no report. {_TIMER_HINT}")


def _print_report(directory: Path, command_error: str | None, say: Printer) -> None:
    from gpumond.report.build import Request, build_report
    from gpumond.report.views import terminal
    from gpumond.report.views.progress import ReadProgress
    from gpumond.report.views.sections import report_document

    try:
        with ReadProgress() as progress:
            request = Request([directory], is_over=True, command_error=command_error)
            report, _ = build_report(request, progress)
        print(file=sys.stderr)
        terminal.show(report_document(report), sys.stderr)
        if report.job is None and command_error is None:
            print(f"  - {_TIMER_HINT}", file=sys.stderr)
        where = printable(shlex.quote(str(directory)))
        print(*how_to_view(where), sep="\n", file=sys.stderr, flush=True)
    except Exception as error:  # noqa: BLE001 - the exit status has to stay the command's
        say(printable(f"No report: {error if isinstance(error, GpumondError) else repr(error)}"))

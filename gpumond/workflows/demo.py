"""A first look: real GPUs under a short training run, or else a replay; then its report."""

import contextlib
import importlib.util
import logging
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

from gpumond.daemon.monitor import BackgroundDaemon
from gpumond.daemon.settings import DaemonSettings
from gpumond.daemon.tracker import GpuTracker
from gpumond.logs.disk.directories import check_writable
from gpumond.logs.records.samples import next_step
from gpumond.logs.spool import Spool
from gpumond.model.errors import GpumondError, NoDriverError
from gpumond.model.faults import Faults, Say
from gpumond.model.metrics.catalogue import describe
from gpumond.model.printing.text import how_to_view, printable
from gpumond.model.printing.units import exact_seconds
from gpumond.model.samples import Owner
from gpumond.report.build import Request, build_report
from gpumond.report.period import Period
from gpumond.report.views import terminal
from gpumond.report.views.sections import report_document
from gpumond.sinks.console import ConsoleSink
from gpumond.sinks.printer import Printer
from gpumond.sinks.tensorboard import TensorBoardSink
from gpumond.sources import replay
from gpumond.workflows.hooking import hook_variables

_WATCH_S = 5.0
_REPLAY_PRINTS_EVERY = 5
_CLOSE_TIMEOUT_S = 10.0


def run_demo(logdir: Path, *, serve: bool, port: int | None, say: Say) -> None:
    try:
        began = time.time()
        _monitor(logdir, say)
        request = Request([logdir], period=Period(since=began), is_over=True)
    except NoDriverError as error:
        say(f"No NVIDIA GPU can be read. {error.why}")
        replay_dir = logdir / "replay"  # apart, so that it never mixes with a real GPU's history
        request = Request([replay_dir], period=Period(since=_replay(replay_dir, say)))
    say("")
    terminal.show(report_document(build_report(request)[0]), sys.stdout)
    say("")
    if serve:
        serve_tensorboard(logdir, port, say)
    else:
        for line in how_to_view(printable(shlex.quote(str(logdir)))):
            say(line)


def _monitor(logdir: Path, say: Say) -> None:
    printer = Printer(say)
    settings = DaemonSettings(logdir, interval_s=1.0, alerts=())
    daemon = BackgroundDaemon(settings, printer, [ConsoleSink(printer)])
    try:
        names = ", ".join(sorted({gpu.gpu.name or "a GPU" for gpu in daemon.status().gpus}))
        printer(printable(f"Monitoring {names} into {logdir}"))
        if importlib.util.find_spec("torch"):
            printer(
                "Training a small network, unedited, as `gpumond run -- python train.py` would:"
            )
            _train(logdir)
        else:
            length = exact_seconds(_WATCH_S)
            printer(f"torch is not installed, so there is no training. Watching for {length}.")
            time.sleep(_WATCH_S)
    finally:
        daemon.stop()


def _train(logdir: Path) -> None:
    command = [sys.executable, "-m", "gpumond.workflows.demo_training"]
    code = subprocess.call(
        command, env={**os.environ, **hook_variables(), "GPUMOND_LOGDIR": str(logdir)}
    )
    if code:
        raise GpumondError(f"The demo's training exited with status {code}. See `gpumond doctor`.")


def _replay(logdir: Path, say: Say) -> float:
    """Log the recording as if it ended now, and return its start time."""
    check_writable(logdir)
    readings = list(replay.replay())
    length_s = len(readings) * replay.INTERVAL_S
    length = exact_seconds(length_s)
    say(f"REPLAY: this is a recording of an H200, {length} long, and not this machine.")
    began = time.time() - length_s
    first_step = next_step(logdir, began, replay.INTERVAL_S)
    tracker = GpuTracker(replay.GPU, Faults(say), lambda pid: Owner(), previous_uuid=None)
    spool = Spool(logdir, capacity=len(readings), say=say, describe=describe)
    logs, console = TensorBoardSink(spool, replay.INTERVAL_S), ConsoleSink(Printer(say))
    for reading in readings:
        wall_time = began + (reading.tick + 1) * replay.INTERVAL_S
        sample = tracker.sample(reading, first_step + reading.tick, wall_time, "replay")
        logs.write(sample)
        if reading.tick % _REPLAY_PRINTS_EVERY == 0:
            console.write(sample)
    console.close(_CLOSE_TIMEOUT_S)
    logs.close(_CLOSE_TIMEOUT_S)
    if spool.dropped:
        raise GpumondError(f"The replay could not be written to {logdir}.")
    say(f"Wrote the replay to {printable(str(logdir))}")
    return began


def serve_tensorboard(logdir: Path, port: int | None, say: Say) -> None:
    """Returns on SIGINT or SIGTERM."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        address = _launch(logdir, port)
        say(f"TensorBoard is at {address}#gpumond (Ctrl-C to stop)")
        while True:
            time.sleep(0.2)  # a signal that lands on another thread waits until this one wakes


def _launch(logdir: Path, port: int | None) -> str:
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    try:
        from tensorboard import program

        board = program.TensorBoard()
        # The plain loader needs no second process, and is quick enough for a demo.
        arguments = ["tensorboard", f"--logdir={logdir}", "--host=127.0.0.1", "--load_fast=false"]
        board.configure(arguments if port is None else [*arguments, f"--port={port}"])
        return str(board.launch())
    except Exception as error:  # it has many ways to fail, and the logs are safe by now
        cause = getattr(error, "msg", None) or repr(error)
        raise GpumondError(
            f"TensorBoard cannot start: {cause}. The logs are in {logdir}."
        ) from error

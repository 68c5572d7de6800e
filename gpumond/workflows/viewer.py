"""Serving a log directory with TensorBoard, on this machine only."""

import contextlib
import logging
import signal
import time
from pathlib import Path

from gpumond.model.errors import GpumondError
from gpumond.model.faults import Say


def serve_tensorboard(logdir: Path, port: int | None, say: Say) -> None:
    """Returns on SIGINT or SIGTERM."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        address = _launch(logdir, port)
        say(f"TensorBoard is at {address}#custom_scalars (Ctrl-C to stop)")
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

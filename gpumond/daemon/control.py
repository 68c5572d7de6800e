"""Stopping a daemon from another process."""

import contextlib
import os
import signal
import time
from pathlib import Path

import psutil

from gpumond.daemon.state import is_running, read_live_status, read_status, start_ticks
from gpumond.model.errors import GpumondError
from gpumond.model.printing.text import printable

_SIGTERM_WAIT_S = 10.0
_SIGKILL_WAIT_S = 3.0


def stop_daemon(logdir: Path) -> int:
    """Returns its PID once it and its children have gone."""
    status, author_uid = read_status(logdir) or (None, None)
    daemon = status.daemon if status else None
    if not status or not daemon or not is_running(status):
        if elsewhere := read_live_status(logdir):
            where = f"on {printable(elsewhere.host)}, in another container or as another user"
            raise GpumondError(f"The daemon for {logdir} runs {where}. Stop it from there.")
        raise GpumondError(f"No daemon is writing to {logdir}. Give the --logdir that it has.")
    try:
        process = psutil.Process(daemon.pid)  # psutil never signals a PID that has been reused
        _check_right_to_stop(process, author_uid, daemon.embedded)
        targets = {member.pid: start_ticks(member.pid) for member in (process, *process.children())}
        process.terminate()
        process.send_signal(signal.SIGCONT)
    except psutil.NoSuchProcess:
        return daemon.pid
    if _await_end(targets, _SIGTERM_WAIT_S):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
        if stuck := _await_end(targets, _SIGKILL_WAIT_S):
            pids = ", ".join(map(str, stuck))
            raise GpumondError(f"PID {pids} is stuck in the kernel and may still hold the driver.")
    return daemon.pid


def _check_right_to_stop(process: psutil.Process, author_uid: int | None, embedded: bool) -> None:
    uid = process.uids().effective
    if uid != author_uid:  # else anyone who can write a status could have root end any process
        raise GpumondError(
            f"PID {process.pid} did not write the status that names it; not stopped."
        )
    if os.geteuid() not in (0, uid):
        raise GpumondError(f"The daemon belongs to {process.username()}. Stop it as them or root.")
    if embedded:
        raise GpumondError(
            f"This monitor is part of a program (PID {process.pid}), which stopping it would end. "
            "Call its stop() there."
        )


def _exists(pid: int, ticks: int | None) -> bool:
    return ticks is not None and start_ticks(pid) == ticks


def _await_end(targets: dict[int, int | None], timeout_s: float) -> list[int]:
    """The PIDs that are still there after `timeout_s`."""
    deadline = time.monotonic() + timeout_s
    while (left := [p for p in targets if _exists(p, targets[p])]) and time.monotonic() < deadline:
        time.sleep(0.02)
    return left

"""Whether a job that has long been silent may still be running, as one that hangs is."""

import contextlib
import itertools
import math
import re
from collections import defaultdict
from enum import Enum
from pathlib import Path

import psutil

from gpumond.logs import layout
from gpumond.logs.reader import last_in_file, read_between, read_header
from gpumond.logs.stored_jobs import StoredFile, StoredJob

_CLOCK_SLACK_S = 600.0  # a file server's clock is not ours
_INNER_PIDS = re.compile(rb"^NSpid:(.*)", re.MULTILINE)


class Liveness(Enum):
    OVER = 0
    UNKNOWN = 1  # it logged no end, and its processes cannot be looked for from here
    RUNNING = 2


class LocalProcesses:
    """When the processes of this host began, by PID."""

    def __init__(self) -> None:
        self._began: dict[int, list[float]] = defaultdict(list)
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.status() != psutil.STATUS_ZOMBIE:
                    for pid in _pids_of(process):
                        self._began[pid].append(process.create_time())

    def may_have_written(self, pid: int, file: StoredFile, began_from: float = -math.inf) -> bool:
        """One that began at another time only has the same PID, as each container has a PID 1."""
        earliest, latest = began_from - _CLOCK_SLACK_S, file.modified + _CLOCK_SLACK_S
        return any(earliest <= began <= latest for began in self._began.get(pid, ()))


def liveness(logdir: Path, job: StoredJob, processes: LocalProcesses) -> Liveness:
    found = (_of_run(logdir, file, processes) for file in job.newest_event_files())
    return max(found, key=lambda each: each.value, default=Liveness.OVER)


def _of_run(logdir: Path, newest: StoredFile, processes: LocalProcesses) -> Liveness:
    path = logdir / newest.path
    header = read_header(path)
    if header and header.role not in ("job", "command"):  # a daemon writes for as long as it lives
        return Liveness.OVER
    if header and header.role == "command" and _has_ending(path):
        return Liveness.OVER
    if header and header.host == layout.host_name() and isinstance(header.pid, int):
        # A job's ending proves nothing here: a notebook goes on after one.
        if processes.may_have_written(header.pid, newest, _process_began(path)):
            return Liveness.RUNNING
        return Liveness.OVER
    if "-worker" in newest.path.parent.name:  # it lives no longer than its rank
        return Liveness.OVER
    return Liveness.OVER if _has_ending(path) else Liveness.UNKNOWN


def _has_ending(path: Path) -> bool:
    last = last_in_file(path)
    return bool(last and last.records("ending"))


def _process_began(path: Path) -> float:
    """The entry after the header says so, in a job's file. Where none does, any time may be it."""
    for entry in itertools.islice(read_between(path), 2):
        for launch in entry.records("launch"):
            if isinstance(began := launch.get("process_began"), float):
                return began
    return -math.inf


def _pids_of(process: psutil.Process) -> set[int]:
    """In a container, a process logs another PID than the host knows it by."""
    with contextlib.suppress(OSError):
        if match := _INNER_PIDS.search(Path(f"/proc/{process.pid}/status").read_bytes()):
            return set(map(int, match[1].split()))
    return {process.pid}

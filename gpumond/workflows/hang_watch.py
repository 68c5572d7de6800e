"""Saying that the job of a `gpumond run` hangs, and ending it if that was asked for."""

import math
import os
import shlex
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from gpumond.logs.live.scanner import JobScanner
from gpumond.model.faults import Say
from gpumond.model.health.job_status import JobStatus, LastingHangs
from gpumond.model.printing.text import printable
from gpumond.model.printing.units import listed
from gpumond.workflows.command_processes import MARK_VARIABLE, CommandProcesses

_POLL_S = 2.0  # longer than a resumed rank takes to write a heartbeat
_SEARCH_S = 1.0
_GRACE_S = 10.0
_STALLED_S = 5.0
_CATCH_UP_S = 30.0  # for ranks to try the disk again


class HangWatch:
    """A thread that reads the ends of the command's logs for as long as it runs."""

    def __init__(
        self, directory: Path | None, say: Say, stop_on_hang: bool, on_stopped: Callable[[], None]
    ) -> None:
        self.has_stopped = False
        self._directory = directory
        self._say: Say = lambda line: say(printable(line))
        self._processes = CommandProcesses() if stop_on_hang else None
        self._on_stopped = on_stopped
        self._lasting = LastingHangs()
        self._said: dict[object, str] = {}  # the state, by job
        self._disk_failed_s = -math.inf
        self._closing = threading.Event()
        self._stopping = threading.Lock()

    @property
    def variables(self) -> dict[str, str]:
        """For the command's environment."""
        return {MARK_VARIABLE: self._processes.mark} if self._processes else {}

    def start(self, pid: int) -> None:
        if self._processes:
            self._processes.add(pid)
        if self._directory:
            scanner = JobScanner(self._directory, _SEARCH_S)
            threading.Thread(target=self._run, args=[scanner], daemon=True).start()
        elif self._processes:
            self._say("--stop-on-hang cannot work without a log directory.")

    def close(self) -> None:
        """It waits for a stop that is under way, and never for the disk."""
        with self._stopping:
            self._closing.set()

    def review(self, jobs: Sequence[JobStatus]) -> bool:
        """Says what is new, and gives whether a job hangs."""
        for job in jobs:
            if job.state == "running" and job.key in self._said:
                del self._said[job.key]
                self._say("The job has gone on.")
        stuck = self._lasting.among(jobs)
        for job in stuck:
            if self._said.get(job.key) != job.state:
                self._said[job.key] = job.state
                self._say(self._words_for(job))
        return any(job.state == "hung" for job in stuck)

    def believable(self, jobs: Sequence[JobStatus]) -> list[JobStatus]:
        """A full or stalled disk silences ranks that are well. It blocks while the disk does."""
        if any(job.cause == "silent_rank" for job in jobs) and not _takes_writes(self._directory):
            if time.monotonic() > self._disk_failed_s + _CATCH_UP_S:
                self._say(f"{self._directory} takes no writes, so silence is not taken for a hang.")
            self._disk_failed_s = time.monotonic()
        is_in_doubt = time.monotonic() < self._disk_failed_s + _CATCH_UP_S
        return [job for job in jobs if not (is_in_doubt and job.cause == "silent_rank")]

    def _words_for(self, job: JobStatus) -> str:
        if job.state == "waiting":
            spared = ", so the command is not stopped" if self._processes else ""
            return f"The job may hang. {job.note} They may be at work on another host{spared}."
        if self._processes:
            return f"The job hangs. {job.note}"
        report = f"gpumond report {shlex.quote(str(self._directory))}"
        return f"The job hangs. {job.note} For more: {report}"

    def _run(self, scanner: JobScanner) -> None:
        said_faults: set[str] = set()
        while not self._closing.wait(_POLL_S):
            listing = scanner.scan()
            for fault in set(listing.faults) - said_faults:
                said_faults.add(fault)
                self._say(fault)
            if self._processes:
                self._processes.refresh()
            jobs = self.believable(listing.jobs)
            with self._stopping:
                if not self._closing.is_set() and self.review(jobs) and self._processes:
                    self._stop(self._processes)
                    return

    def _stop(self, processes: CommandProcesses) -> None:
        self.has_stopped = True
        self._say("Ending the command, as --stop-on-hang asks.")
        if left := processes.end(_GRACE_S):
            self._say(f"SIGKILL did not end these PIDs, which may still hold GPUs: {listed(left)}.")
        self._on_stopped()


def _takes_writes(directory: Path | None) -> bool:
    began_s = time.monotonic()
    try:
        with tempfile.TemporaryFile(dir=directory) as file:
            file.write(os.urandom(1 << 14))
            file.flush()
            os.fsync(file.fileno())
    except OSError:
        return False
    return time.monotonic() - began_s < _STALLED_S

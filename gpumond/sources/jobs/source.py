"""The daemon's end of the helper that reads the jobs' logs."""

import contextlib
import json
import os
import select
import sys
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from gpumond.logs.layout import JOBS
from gpumond.model.errors import DriverError
from gpumond.model.faults import Faults
from gpumond.model.health.job_status import JobListing, JobStatus
from gpumond.sources.children import Child, Children, describe_exit, kill, python_environment
from gpumond.sources.schedule import Backoff

_PERIOD_S = (2.0, 5.0)  # the daemon's interval, within these
_ANSWER_S = 30.0
_MOST_ANSWER_BYTES = 1 << 20
_CHUNK_BYTES = 1 << 16


class _HelperError(Exception):
    """The helper gave no listing."""


class JobSource:
    """A thread that delivers a JobListing every few seconds, once jobs/ has any entry."""

    def __init__(
        self,
        logdir: Path,
        interval_s: float,
        gpu_uuids: Callable[[], Sequence[str]],
        faults: Faults,
        deliver: Callable[[JobListing], None],
    ) -> None:
        self.answer_s = _ANSWER_S
        self._logdir = logdir
        self._period_s = min(max(interval_s, _PERIOD_S[0]), _PERIOD_S[1])
        self._gpu_uuids = gpu_uuids
        self._faults = faults
        self._deliver = deliver
        self._children = Children()  # its own, so that a stalled disk takes no place from NVML
        self._helper: Child | None = None
        self._is_needed = False
        self._closing = threading.Event()
        threading.Thread(target=self._run, name="gpumond-jobs", daemon=True).start()

    def pids(self) -> list[int]:
        return self._children.pids()

    def close(self, timeout_s: float) -> None:
        self._closing.set()
        self._children.close(timeout_s)

    def _run(self) -> None:
        retries, wait_s = Backoff(self._period_s, 60.0), 0.0
        while not self._closing.wait(wait_s):
            wait_s = self._period_s
            self._is_needed = self._is_needed or _has_entries(self._logdir / JOBS)
            if not self._is_needed:
                continue
            try:
                listing = self._ask()
            except (_HelperError, DriverError, OSError, ValueError) as error:
                listing, wait_s = JobListing(is_read=False), retries.next_wait_s()
                self._drop_helper()
                if not self._closing.is_set():
                    self._faults.begin("jobs", f"Cannot read the jobs' logs: {error}.")
            else:
                retries.reset()
                self._faults.clear("jobs", "The jobs' logs can be read again.")
            self._deliver(listing)
        self._drop_helper()

    def _ask(self) -> JobListing:
        if self._helper is None:
            if self._children.pids():
                raise _HelperError("their reader is stuck on the disk")
            command = [sys.executable, "-S", "-m", "gpumond.sources.jobs.helper", str(self._logdir)]
            self._helper = self._children.spawn(command, env=python_environment(), interactive=True)
        assert self._helper.stdin
        with contextlib.suppress(BrokenPipeError):  # reading tells how it has ended
            os.write(self._helper.stdin.fileno(), f"{json.dumps(self._gpu_uuids())}\n".encode())
        data = json.loads(self._read_line(self._helper))
        jobs = [JobStatus.from_data(job) for job in data["jobs"]]
        return JobListing(jobs, data["faults"], data["is_read"])

    def _read_line(self, helper: Child) -> bytes:
        assert helper.stdout
        line, until_s, poller = b"", time.monotonic() + self.answer_s, select.poll()
        poller.register(helper.stdout, select.POLLIN)
        while not line.endswith(b"\n"):
            if not poller.poll(1000 * max(until_s - time.monotonic(), 0)):
                raise _HelperError(f"their reader gave no answer in {self.answer_s:g} s")
            if not (chunk := os.read(helper.stdout.fileno(), _CHUNK_BYTES)):
                raise _HelperError(f"their reader {describe_exit(helper)}")
            if len(line := line + chunk) > _MOST_ANSWER_BYTES:
                raise _HelperError("their reader's answer is too long")
        return line

    def _drop_helper(self) -> None:
        helper, self._helper = self._helper, None
        if helper:
            kill(helper)
            for pipe in filter(None, (helper.stdin, helper.stdout)):
                pipe.close()


def _has_entries(folder: Path) -> bool:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        return any(entries)
    return False

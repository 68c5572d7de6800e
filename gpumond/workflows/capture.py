"""`gpumond capture`: asking a running job for a capture, and waiting for it."""

import contextlib
import math
import os
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePath

from gpumond.logs import capture_files
from gpumond.logs.layout import host_name
from gpumond.logs.live.following import RankFollower
from gpumond.logs.liveness import LocalProcesses
from gpumond.logs.stored_jobs import StoredFile
from gpumond.model.captures import CaptureNote, CaptureRequest
from gpumond.model.errors import GpumondError
from gpumond.model.faults import Say
from gpumond.model.health.heartbeats import LONGEST_BEAT_S, Heartbeat
from gpumond.model.points import Ending, Point
from gpumond.model.printing import units
from gpumond.model.printing.text import counted
from gpumond.report.read.jobs import Job, JobProcess, choose_job, find_jobs
from gpumond.report.read.records import LogReader

LEAD_S = 4.0  # for every rank to find the request
SILENT_S = 30.0  # a rank writes a heartbeat every 5 s
_RECENT_S = 300.0  # hosts' clocks differ
_POLL_S = 0.2


class _Rank:
    """One rank of a running job, as the end of its log shows it."""

    def __init__(self, process: JobProcess) -> None:
        self.number = process.rank
        self.newest = max(process.files, key=lambda file: file.period.until)
        self.step: int | None = None  # the one under way, at `step_at`
        self.step_s = self.step_at = 0.0
        self.has_ended = self.hangs = False
        self.note: CaptureNote | None = None  # the latest answer to `request`
        self.request: CaptureRequest | None = None
        self.problem: str | None = None
        self._process = process
        self._follower = RankFollower(self.newest.path)
        self._files: list[Path] = []
        self._latest = -math.inf
        self._heard_at = self._asked_at = time.monotonic()

    def look(self) -> None:
        for wall_time, value in self._follower.news():
            self._heard_at = time.monotonic()
            if isinstance(value, CaptureNote):
                if self.request is not None and value.request == self.request.name:
                    self.note = value
            elif wall_time >= self._latest:
                self._latest = wall_time
                self._note_state(wall_time, value)

    def _note_state(self, wall_time: float, value: object) -> None:
        self.has_ended = isinstance(value, Ending)
        if isinstance(value, Heartbeat):
            self.hangs = value.is_overdue
            self.step, self.step_at = value.step, wall_time
        elif isinstance(value, Point) and (steps := value.steps):
            self.step, self.step_at, self.hangs = steps.last + 1, steps.ended, False
            if value.captured_s is None:
                self.step_s = (steps.ended - steps.began) / (steps.last + 1 - steps.first)

    def is_running(self, processes: LocalProcesses) -> bool:
        process = self._process
        if self.has_ended or process.period.until < time.time() - _RECENT_S:
            return False
        if process.host != host_name() or process.pid is None:
            return True
        last_write = StoredFile(PurePath(), 0, process.period.until, 0)
        return processes.may_have_written(process.pid, last_write)

    def step_in(self, seconds: float) -> int:
        age_s = min(max(time.time() - self.step_at, 0.0), LONGEST_BEAT_S)
        return (self.step or 0) + math.ceil((age_s + seconds) / (self.step_s or seconds))

    def ask(self, request: CaptureRequest) -> None:
        """Only one of its directories is the one that it watches."""
        self.request, self._asked_at = request, time.monotonic()
        for directory in self._follower.directories():
            try:
                self._files.append(capture_files.put_request(directory, request))
            except OSError as error:
                raise GpumondError(f"Cannot write to {directory}: {error.strerror}.") from None

    def withdraw(self) -> None:
        for path in self._files:
            with contextlib.suppress(OSError):
                path.unlink()

    def is_waited_for(self) -> bool:
        if self.note is not None and (self.note.summary or self.note.problem):
            self.problem = self.note.problem
            return False
        self.problem = self._find_problem()
        return self.problem is None

    def _find_problem(self) -> str | None:
        """Why no answer will come."""
        now = time.monotonic()
        if self.has_ended and now - self._heard_at > _POLL_S:  # a new directory follows at once
            return "it has ended"
        if self.hangs:
            return "it makes no progress. `gpumond report` says where it stands"
        if now - self._heard_at > SILENT_S:
            return f"it has logged nothing for {SILENT_S:.0f} s, so it was killed or is stopped"
        if now - self._asked_at > SILENT_S and all(path.exists() for path in self._files):
            return "it does not take the request. Its gpumond may be too old"
        return None


def capture_job(directories: Sequence[Path], run: str | None, steps: int, say: Say) -> str:
    """Gives the job's name, once the capture is in its log."""
    request = CaptureRequest(steps, name=os.urandom(8).hex())
    job, ranks = _running_job(LogReader(directories, None), run)
    ranks = _ranks_to_ask(job, ranks)
    if ranks[1:]:
        request = _for_the_same_steps(request, ranks)
    try:
        for rank in ranks:
            rank.ask(request)
        when = "" if request.first_step is None else f", from step {request.first_step:,}"
        say(f"Asked {job.name} to capture {counted(steps, 'step')}{when}. Waiting.")
        _wait_for(ranks)
    finally:
        for rank in ranks:
            rank.withdraw()
    _check_answers(job, ranks, say)
    return job.name


def _running_job(reader: LogReader, run: str | None) -> tuple[Job, list[_Rank]]:
    """With those of its ranks that run."""
    jobs, processes = [job for job in find_jobs(reader) if job.ranks], LocalProcesses()
    if run is None:
        jobs = [job for job in jobs if job.period.until >= time.time() - _RECENT_S]
    else:
        jobs = [choose_job(jobs, run)]
    running = [(job, ranks) for job in jobs if (ranks := _running_ranks(job, processes))]
    own = [(job, ranks) for job, ranks in running if all(map(_is_own, ranks))]
    if not running:
        where = units.listed(reader.directories)
        what = f"No job is running in {where}" if run is None else f"{jobs[0].name} is not running"
        raise GpumondError(f"{what}. `gpumond run --capture -- COMMAND` starts and captures one.")
    if not own:
        names = units.listed([job.name for job, _ in running])
        raise GpumondError(f"{names} is another user's. Only a job's owner can capture it.")
    if own[1:]:
        names = units.listed([job.name for job, _ in reversed(own)])
        raise GpumondError(f"{len(own)} jobs are running: {names}. Choose one with --run.")
    return own[0]


def _running_ranks(job: Job, processes: LocalProcesses) -> list[_Rank]:
    ranks = [_Rank(job.ranks[number]) for number in sorted(job.ranks)]
    for rank in ranks:
        rank.look()
    return [rank for rank in ranks if rank.is_running(processes)]


def _is_own(rank: _Rank) -> bool:
    return capture_files.is_own(rank.newest.path.stat())


def _ranks_to_ask(job: Job, ranks: Sequence[_Rank]) -> list[_Rank]:
    if with_steps := [rank for rank in ranks if rank.step is not None]:
        return with_steps
    raise GpumondError(
        f"{job.name} has made no training step so far. Try again once it has, or loop over "
        "timer.steps()."
    )


def _for_the_same_steps(request: CaptureRequest, ranks: Sequence[_Rank]) -> CaptureRequest:
    """The ranks do not talk about it, so it names a step that none will have reached."""
    first_step = max(rank.step_in(LEAD_S) for rank in ranks) + 2
    turn_steps = first_step - min(rank.step or 0 for rank in ranks)
    return replace(request, first_step=first_step, turn_steps=turn_steps)


def _wait_for(ranks: Sequence[_Rank]) -> None:
    while ranks := [rank for rank in ranks if rank.is_waited_for()]:
        time.sleep(_POLL_S)
        for rank in ranks:
            rank.look()


def _check_answers(job: Job, ranks: Sequence[_Rank], say: Say) -> None:
    notes = [rank.note for rank in ranks if rank.note and rank.note.trace]
    failed = [rank for rank in ranks if not (rank.note and rank.note.trace)]
    if not notes:
        raise GpumondError(f"{job.name} made no capture: {failed[0].problem}.")
    for rank in failed:
        say(f"Rank {rank.number} made no capture: {rank.problem}.")
    captured = list(dict.fromkeys(note.which_steps for note in notes))
    say(f"Captured {' on some ranks, and '.join(captured)}.")

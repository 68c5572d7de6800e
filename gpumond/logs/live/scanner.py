"""Finding the running jobs among all that a log directory holds."""

import contextlib
import functools
import os
import pwd
import random
import stat
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from gpumond.logs.layout import JOBS
from gpumond.logs.live.folders import Check, NewestFiles, RunFile, names_in, open_folder
from gpumond.logs.live.ranks import may_still_run, read_ranks, running_launches
from gpumond.logs.live.summary import summarise
from gpumond.model.health.job_status import JobListing, JobStatus
from gpumond.model.printing.text import printable

_CPU_FOR_A_USER_S = 2.0  # in one look, so that nobody's logs can crowd out another's
_MOST_RUNS = 16_384  # of one job
_MOST_FOLLOWED = 1024  # of one user's directories
_MOST_REMEMBERED = 20_000
_MOST_FAULTS = 4
_MAX_NESTING = 3  # of `gpumond run`
_FORGET_S = (150.0, 450.0)  # a span, so that not all are read again at once
_SETTLED_S = 60.0
_JOBS = JOBS.name


class _TooMuchError(Exception):
    """A user's logs take more than their share."""


@dataclass
class _Look:
    """What one scan has found, and what each user's logs have cost."""

    jobs: list[JobStatus] = field(default_factory=list)
    faults: dict[object, str] = field(default_factory=dict)
    followed: list[str] = field(default_factory=list)
    followed_by_owner: Counter[int] = field(default_factory=Counter)
    spent_s: dict[int, float] = field(default_factory=dict)


class JobScanner:
    """Each scan reads the jobs that ran at the last one, and then searches for more.

    A search that takes over `search_s` goes on at the next scan. Directories whose jobs are over
    are remembered, and read again only when they change, or after some minutes.
    """

    def __init__(self, logdir: Path, search_s: float) -> None:
        self._folder = logdir / JOBS
        self._search_s = search_s
        self._search: Iterator[os.DirEntry[str]] | None = None
        self._followed: list[str] = []
        self._over: dict[str, tuple[object, float]] = {}  # its signature, and until when

    def scan(self) -> JobListing:
        """It blocks on the disk, and raises nothing for what it finds there."""
        look = _Look()
        try:
            with open_folder(os.path.realpath(self._folder)) as folder:
                for name in self._followed:
                    self._visit(folder, name, look)
                self._search_on(folder, look)
        except (FileNotFoundError, NotADirectoryError):
            self._search = None
        except OSError as error:
            self._search = None
            fault = printable(f"Cannot read {self._folder}: {error.strerror}.")
            return JobListing(faults=[fault], is_read=False)
        self._followed = look.followed
        faults = [printable(fault) for fault in look.faults.values()]
        return JobListing(_with_distinct_names(look.jobs), faults[:_MOST_FAULTS])

    def _search_on(self, folder: int, look: _Look) -> None:
        seen, until_s = set(self._followed), time.monotonic() + self._search_s
        self._search = self._search or os.scandir(self._folder)
        for entry in self._search:
            if entry.name not in seen:
                self._visit(folder, entry.name, look)
            if time.monotonic() > until_s:
                look.faults["search"] = (
                    f"{self._folder} is too large or too slow to search at once, so jobs may be "
                    "missing. `gpumond prune` removes old ones."
                )
                return
        self._search = None
        now_s = time.monotonic()
        self._over = {name: over for name, over in self._over.items() if over[1] > now_s}

    def _visit(self, folder: int, name: str, look: _Look) -> None:
        with contextlib.suppress(OSError):  # it is gone, or private
            info = os.lstat(name, dir_fd=folder)
            if not stat.S_ISDIR(info.st_mode):
                return
            signature = info.st_mtime_ns, _changed_ns(folder, f"{name}/{_JOBS}")
            known, until_s = self._over.get(name, (None, 0.0))
            if known == signature and time.monotonic() < until_s:
                return
            self._over.pop(name, None)
            is_over = self._read_within_share(folder, name, info.st_uid, look)
            if is_over and not _is_recent(max(signature)) and len(self._over) < _MOST_REMEMBERED:
                self._over[name] = signature, time.monotonic() + random.uniform(*_FORGET_S)

    def _read_within_share(self, folder: int, name: str, owner: int, look: _Look) -> bool:
        """Gives whether its jobs are over."""
        start_s = time.thread_time() - look.spent_s.get(owner, 0.0)
        reading = _Reading(_user_name(owner), _limit_of(start_s + _CPU_FOR_A_USER_S))
        try:
            if look.spent_s.get(owner, 0.0) > _CPU_FOR_A_USER_S:
                raise _TooMuchError
            if look.followed_by_owner[owner] >= _MOST_FOLLOWED:
                raise _TooMuchError
            reading.read(folder, name, f"{self._folder}/{name}", _MAX_NESTING)
        except _TooMuchError:
            look.faults[owner] = (
                f"The logs of {reading.user} in {self._folder} are too many or too large to read, "
                "so their jobs may be missing."
            )
            return False
        except OSError:
            raise
        except Exception as error:  # noqa: BLE001 - one job's logs must not hide the others
            look.faults["error"] = f"Cannot read {self._folder / name}: {type(error).__name__}."
            return False
        finally:
            look.spent_s[owner] = time.thread_time() - start_s
        if reading.jobs:
            look.jobs += reading.jobs
            look.followed.append(name)
            look.followed_by_owner[owner] += len(reading.jobs)
        return reading.is_over


@dataclass
class _Reading:
    """Of one directory of jobs/: a job's own, or that of a `gpumond run` with jobs of its own."""

    user: str
    check: Check
    jobs: list[JobStatus] = field(default_factory=list)
    is_over: bool = True

    def read(self, parent: int, name: str, path: str, nesting: int) -> None:
        files: list[RunFile] = []
        with open_folder(name, parent) as folder:
            newest = NewestFiles(folder, self.check)
            for run in names_in(folder, self.check):
                if run == _JOBS and nesting:
                    self._read_inner(folder, f"{path}/{_JOBS}", nesting - 1)
                elif run.startswith("rank") and "-worker" not in run:
                    if file := newest.of(run):
                        files.append(file)
                    elif _is_recent(_changed_ns(folder, run)):
                        self.is_over = False  # its first file is about to come
                if len(files) > _MOST_RUNS:
                    raise _TooMuchError
            if files:
                self._read_job(folder, files, path)

    def _read_inner(self, parent: int, path: str, nesting: int) -> None:
        with contextlib.suppress(OSError), open_folder(_JOBS, parent) as folder:
            for name in names_in(folder, self.check):
                with contextlib.suppress(OSError):
                    self.read(folder, name, f"{path}/{name}", nesting)
                if _is_recent(_changed_ns(folder, name)):
                    self.is_over = False  # the signature does not reach this deep

    def _read_job(self, folder: int, files: list[RunFile], path: str) -> None:
        if not may_still_run(folder, max(files, key=lambda file: file.modified)):
            return
        self.is_over = False
        ranks, now = read_ranks(folder, files, self.check), time.time()
        for launch in running_launches(ranks, now, self.check):
            self.check()
            self.jobs.append(summarise(launch, path, self.user, now))
            if len(self.jobs) > _MOST_FOLLOWED:
                raise _TooMuchError


def _limit_of(cpu_until_s: float) -> Check:
    """The thread's clock takes a system call, and cannot run faster than the monotonic one."""
    safe_until_s = time.monotonic() + cpu_until_s - time.thread_time()

    def check() -> None:
        if time.monotonic() > safe_until_s and time.thread_time() > cpu_until_s:
            raise _TooMuchError

    return check


def _changed_ns(parent: int, name: str) -> int:
    try:
        return os.lstat(name, dir_fd=parent).st_mtime_ns
    except OSError:
        return 0


def _is_recent(changed_ns: int) -> bool:
    return time.time() - changed_ns / 1e9 < _SETTLED_S


@functools.lru_cache(maxsize=1024)
def _user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def _with_distinct_names(jobs: list[JobStatus]) -> list[JobStatus]:
    """Oldest first. Later namesakes are NAME#2, NAME#3 and so on."""
    named: dict[str, JobStatus] = {}
    counts: Counter[str] = Counter()
    for job in sorted(jobs, key=lambda job: job.began):
        name = job.name
        while name in named:
            counts[job.name] += 1
            name = f"{job.name}#{counts[job.name] + 1}"
        named[name] = replace(job, name=name)
    return list(named.values())

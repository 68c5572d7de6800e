"""The directories below `jobs/`: their names, and claiming one for a single writer."""

import contextlib
import dataclasses
import itertools
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePath

import psutil

from gpumond.logs.disk.descriptors import require_free_descriptor
from gpumond.logs.disk.directories import is_of_another_user, make_directory
from gpumond.logs.entries import Header, Run
from gpumond.logs.layout import JOBS, safe_name
from gpumond.logs.reader import gpu_numbers
from gpumond.model.faults import Faults, Say


@dataclass(frozen=True)
class JobRun(Run):
    """A run whose directory is yet to be chosen. Its path only tells it from the others."""

    part: int
    worker: int | None


def job_directory(job: str) -> PurePath:
    """Characters that the locale cannot put in a file's name become their codes."""
    return JOBS / safe_name(_encodable(job))


def _encodable(name: str) -> str:
    encoding = sys.getfilesystemencoding()
    return name.encode(encoding, "backslashreplace").decode(encoding)


def job_run(header: Header, device: int | None, part: int, worker: int | None) -> JobRun:
    name = "cpu" if device is None else f"cuda_{device}"
    return JobRun(job_directory(header.job or "") / name, header, part, worker)


class Claims:
    """Gives each JobRun a directory that nobody has written to. It blocks on the disk."""

    def __init__(self, logdir: Path, say: Say) -> None:
        self._logdir = logdir
        self._faults = Faults(say)
        self._placed: dict[PurePath, tuple[Run, Run]] = {}
        self._taken: dict[PurePath, int] = {}

    def place(self, run: Run) -> Run:
        assert isinstance(run, JobRun)
        if run.path not in self._placed or self._placed[run.path][0] != run:
            self._placed[run.path] = run, self._claim(run)
        placed = self._placed[run.path][1]
        if not (directory := self._logdir / placed.path).is_dir():
            self._faults.begin("deleted", f"{directory} is gone, with its logs. Starting it anew.")
        return placed

    def _claim(self, run: JobRun) -> Run:
        require_free_descriptor()  # or the daemon's numbers would be missed
        header = run.header
        if header.gpu_uuid in (numbers := gpu_numbers(self._logdir)):
            header = dataclasses.replace(header, gpu_index=numbers[header.gpu_uuid])
        worker = "" if run.worker is None else f"-worker{run.worker}"
        device = "cpu" if header.gpu_index is None else f"gpu_{header.gpu_index}"
        directory = self._own_job_directory(run.path.parent)
        if (job := header.job or "") != _encodable(job):
            cause = f"This locale ({sys.getfilesystemencoding()}) cannot write {job!a} in a path"
            self._faults.begin("locale", f"{cause}. Logging to {self._logdir / directory}.")
        return Run(self._make_new(directory / f"rank{header.rank}{worker}-{device}"), header)

    def _own_job_directory(self, wanted: PurePath) -> PurePath:
        """`wanted` or, if another user has that, `wanted+USER`, which all ranks arrive at."""
        make_directory(self._logdir, wanted.parent)
        for path in _names_for_this_user(wanted):
            with contextlib.suppress(FileExistsError):
                make_directory(self._logdir, path, exist_ok=False)
            if not is_of_another_user(self._logdir / path):
                break
        if path != wanted:
            taken, own = self._logdir / wanted, self._logdir / path
            self._faults.begin(wanted, f"{taken} is another user's. Logging to {own} instead.")
        return path

    def _make_new(self, wanted: PurePath) -> PurePath:
        path, self._taken[wanted] = make_new(self._logdir, wanted, self._taken.get(wanted, 0))
        return path


def _names_for_this_user(wanted: PurePath) -> Iterator[PurePath]:
    yield wanted
    own = f"{wanted.name}+{safe_name(psutil.Process().username())}"
    yield wanted.with_name(own)
    for number in itertools.count(2):
        yield wanted.with_name(f"{own}.{number}")


def make_new(logdir: Path, wanted: PurePath, taken: int = 0) -> tuple[PurePath, int]:
    """Make `wanted` or, where that exists, `wanted.2` and so on. Gives it, and its number."""
    numbers = itertools.count(taken + 1)
    while True:
        number = next(numbers)
        path = wanted if number == 1 else wanted.with_name(f"{wanted.name}.{number}")
        make_directory(logdir, path.parent)
        with contextlib.suppress(FileExistsError):
            make_directory(logdir, path, exist_ok=False)
            return path, number

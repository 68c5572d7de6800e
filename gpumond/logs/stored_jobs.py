"""The files of each job below `jobs/`, and deleting them.

Other users may change these directories meanwhile, and root may be the one who deletes. So each
step of a path is opened from the one before, and never through a link.
"""

import contextlib
import math
import os
import stat
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePath

from gpumond.logs import layout
from gpumond.logs.capture_files import is_capture_file
from gpumond.logs.writer import DRAFT_NAME

_MAX_DEPTH = 8  # `gpumond run` within `gpumond run` makes five
_BETWEEN_LAUNCHES_S = 600.0
_STATE_FILES = ("lock", "status.json", "status.new", "daemon.log")


@dataclass(frozen=True)
class StoredFile:
    path: PurePath  # below the log directory
    size: int
    modified: float
    owner: int

    @property
    def is_event_file(self) -> bool:
        return layout.is_event_file(self.path.name)

    @property
    def began(self) -> float:
        if self.is_event_file:
            return min(layout.stamp_of(Path(self.path)), self.modified)
        return self.modified


@dataclass
class StoredJob:
    """What gpumond wrote in a directory of `jobs/`: all, or one launch's part if names repeat."""

    directory: PurePath
    files: list[StoredFile] = field(default_factory=list)
    began: float = math.inf
    last_write: float = -math.inf

    def add(self, files: Sequence[StoredFile]) -> None:
        self.files += files
        self.began = min(self.began, *(file.began for file in files))
        self.last_write = max(self.last_write, *(file.modified for file in files))

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    def newest_event_files(self) -> list[StoredFile]:
        """One for each run."""
        in_order = sorted(self.files, key=lambda file: file.path)
        return list({file.path.parent: file for file in in_order if file.is_event_file}.values())


def stored_jobs(logdir: Path, directory: PurePath) -> list[StoredJob]:
    """Those of one directory of `jobs/`, oldest first. Raises if a part cannot be listed."""
    with _opened(logdir, directory) as descriptor:
        files = list(_own_files(descriptor, directory))
    if not any(file.is_event_file for file in files):
        return []
    is_of_a_command = any(file.path.parent == directory / layout.COMMAND_RUN for file in files)
    runs: dict[PurePath, StoredJob] = defaultdict(lambda: StoredJob(directory))
    for file in files:
        runs[directory if is_of_a_command else file.path.parent].add([file])
    jobs: list[StoredJob] = []
    for run in sorted(runs.values(), key=lambda run: run.began):
        if jobs and run.began <= jobs[-1].last_write + _BETWEEN_LAUNCHES_S:
            jobs[-1].add(run.files)
        else:
            jobs.append(run)
    return jobs


def delete(logdir: Path, job: StoredJob) -> None:
    """Its files, and the directories that are empty then."""
    for file in job.files:
        with contextlib.suppress(FileNotFoundError), _opened(logdir, file.path.parent) as parent:
            os.unlink(file.path.name, dir_fd=parent)
    folders = {folder for file in job.files for folder in file.path.parents}
    for folder in sorted(folders - set(job.directory.parents), reverse=True):
        with contextlib.suppress(OSError), _opened(logdir, folder.parent) as parent:
            os.rmdir(folder.name, dir_fd=parent)


@contextlib.contextmanager
def _opened(start: Path | int, below: PurePath) -> Iterator[int]:
    """A descriptor of a directory below a path, or below another descriptor."""
    flags = os.O_RDONLY | os.O_DIRECTORY
    descriptor = os.dup(start) if isinstance(start, int) else os.open(start, flags)
    try:
        for part in below.parts:
            parent = descriptor
            descriptor = os.open(part, flags | os.O_NOFOLLOW, dir_fd=parent)
            os.close(parent)
        yield descriptor
    finally:
        os.close(descriptor)


def _own_files(descriptor: int, directory: PurePath) -> Iterator[StoredFile]:
    for name in os.listdir(descriptor):
        with contextlib.suppress(FileNotFoundError):
            path, info = directory / name, os.lstat(name, dir_fd=descriptor)
            if stat.S_ISDIR(info.st_mode) and len(directory.parts) < _MAX_DEPTH:
                with _opened(descriptor, PurePath(name)) as inner:
                    yield from _own_files(inner, path)
            elif stat.S_ISREG(info.st_mode) and _is_ours(path):
                yield StoredFile(path, info.st_size, info.st_mtime, info.st_uid)


def _is_ours(path: PurePath) -> bool:
    if path.parent.name == layout.STATE.name:
        return path.name in _STATE_FILES
    return path.name == DRAFT_NAME or layout.is_event_file(path.name) or is_capture_file(path.name)

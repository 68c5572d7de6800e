"""Deleting the daemon's own old event files, where that was asked for."""

import contextlib
import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from gpumond.logs import layout
from gpumond.logs.writer import Rotation

_ALWAYS_KEPT = 2  # TensorBoard breaks if either of a run's newest two files is deleted
_FILES_PER_LIMIT = 10


@dataclass(frozen=True)
class _File:
    modified: float
    size: int
    directory: int  # a descriptor, so that nobody can swap the directory for a link
    name: str
    deletable: bool


@dataclass(frozen=True)
class Retention:
    keep_s: float | None = None
    max_bytes: int | None = None

    def __bool__(self) -> bool:
        return self.keep_s is not None or self.max_bytes is not None

    def rotation(self, runs: int) -> Rotation:
        """Only whole files are deleted, so each must be small beside the limits."""
        max_bytes, max_age_s = Rotation.max_bytes, Rotation.max_age_s
        if self.max_bytes is not None:
            max_bytes = min(max_bytes, self.max_bytes // (_FILES_PER_LIMIT * runs))
        if self.keep_s is not None:
            max_age_s = min(max_age_s, self.keep_s / _FILES_PER_LIMIT)
        return Rotation(max_bytes, max_age_s)

    def apply(self, logdir: Path, wall_time: float) -> None:
        """Delete, oldest first, until both limits are kept."""
        with contextlib.ExitStack() as descriptors:
            directories = (*layout.gpu_runs(logdir).values(), logdir / layout.HOST_RUN)
            files = [file for path in directories for file in _own_files(path, descriptors)]
            total = sum(file.size for file in files)
            for file in sorted(files, key=lambda file: file.modified):
                too_old = self.keep_s is not None and wall_time - file.modified > self.keep_s
                too_much = self.max_bytes is not None and total > self.max_bytes
                if file.deletable and (too_old or too_much):
                    with contextlib.suppress(FileNotFoundError):
                        os.unlink(file.name, dir_fd=file.directory)
                    total -= file.size


def _own_files(path: Path, descriptors: contextlib.ExitStack) -> Iterator[_File]:
    """Plain files that this user wrote on this host."""
    try:
        directory = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    except OSError:
        return
    descriptors.callback(os.close, directory)
    found = {}
    for name in sorted(os.listdir(directory)):
        if layout.is_event_file(name, host=layout.host_name()):
            with contextlib.suppress(FileNotFoundError):
                info = os.lstat(name, dir_fd=directory)
                if stat.S_ISREG(info.st_mode) and info.st_uid == os.geteuid():
                    found[name] = info
    for age, (name, info) in enumerate(reversed(found.items())):
        yield _File(info.st_mtime, info.st_size, directory, name, age >= _ALWAYS_KEPT)

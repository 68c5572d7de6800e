"""Walking directories that other users change meanwhile: by descriptor, and never by a link."""

import contextlib
import os
import stat
from collections.abc import Callable, Iterator
from typing import NamedTuple

from gpumond.logs import layout

_FLAGS = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY

Check = Callable[[], None]
"""Raises once the time for a directory is used up."""


class RunFile(NamedTuple):
    """A run's newest event file."""

    run: str
    name: str
    modified: float


def open_folder(name: str, parent: int | None = None) -> contextlib.closing["Descriptor"]:
    return contextlib.closing(Descriptor(os.open(name, _FLAGS | os.O_DIRECTORY, dir_fd=parent)))


class Descriptor(int):
    def close(self) -> None:
        os.close(self)


def names_in(folder: int, check: Check) -> Iterator[str]:
    """One at a time, since there may be millions."""
    with os.scandir(folder) as entries:
        for entry in entries:
            check()
            yield entry.name


def newest_file(job: int, run: str, check: Check) -> RunFile | None:
    with contextlib.suppress(OSError), open_folder(run, job) as folder:
        if name := max(filter(layout.is_event_file, names_in(folder, check)), default=None):
            info = os.lstat(name, dir_fd=folder)
            if stat.S_ISREG(info.st_mode):
                return RunFile(run, name, info.st_mtime)
    return None


@contextlib.contextmanager
def open_file(job: int, file: RunFile) -> Iterator[tuple[int, int]]:
    """A descriptor, and the size. Raises OSError if it has become a pipe or a link."""
    with open_folder(file.run, job) as folder:
        descriptor = Descriptor(os.open(file.name, _FLAGS, dir_fd=folder))
    with contextlib.closing(descriptor):
        info = os.fstat(descriptor)
        if not stat.S_ISREG(info.st_mode):
            raise OSError(f"{file.name} is not a file")
        yield descriptor, info.st_size

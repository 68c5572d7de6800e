"""Walking directories that other users change meanwhile: by descriptor, and never by a link."""

import contextlib
import os
import stat
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

from gpumond.logs.layout import is_event_file

_FLAGS = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
_NAMES_TRIED = 3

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


class NewestFiles:
    """Finds the newest event file of each run of one job.

    Ranks begin within a second or two, so their files share a few names. Trying those is much
    quicker than a listing.
    """

    def __init__(self, job: int, check: Check) -> None:
        self._job = job
        self._check = check
        self._names: deque[str] = deque(maxlen=_NAMES_TRIED)

    def of(self, run: str) -> RunFile | None:
        for name in self._names:
            if file := self._if_newest(run, name):
                return file
        with contextlib.suppress(OSError), open_folder(run, self._job) as folder:
            if name := max(filter(is_event_file, names_in(folder, self._check)), default=""):
                info = os.lstat(name, dir_fd=folder)
                if stat.S_ISREG(info.st_mode):
                    self._names.appendleft(name)
                    return RunFile(run, name, info.st_mtime)
        return None

    def _if_newest(self, run: str, name: str) -> RunFile | None:
        """It is if it was written to after its directory last changed."""
        try:
            file = os.lstat(f"{run}/{name}", dir_fd=self._job)
            folder = os.lstat(run, dir_fd=self._job)
        except OSError:
            return None
        is_plain = stat.S_ISDIR(folder.st_mode) and stat.S_ISREG(file.st_mode)
        if is_plain and file.st_mtime > folder.st_mtime:
            return RunFile(run, name, file.st_mtime)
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

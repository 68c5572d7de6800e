"""Descriptors in a process that is not ours: it may run out of them, or close all that it finds."""

import contextlib
import os

_MARK: int = getattr(os, "O_NONBLOCK", 0)  # it does nothing to a regular file, so few set it


def require_free_descriptor() -> None:
    """Raise OSError if there is none, ahead of code that would take that for a missing file."""
    os.close(os.open(os.devnull, os.O_RDONLY))


class HeldFile:
    """A file that stays open, and is opened again if the program has closed its descriptor.

    By then the number may stand for a file of the program's, so it is neither used nor closed.
    """

    def __init__(self, path: str | os.PathLike[str], flags: int) -> None:
        self._path = path
        self._flags = flags | _MARK
        self._held: tuple[int, os.stat_result] | None = None

    def descriptor(self) -> int:
        descriptor = self._own_descriptor()
        if descriptor is None:
            self._held = None
            descriptor = os.open(self._path, self._flags)
            self._held = descriptor, os.fstat(descriptor)
        return descriptor

    def close(self) -> None:
        descriptor, self._held = self._own_descriptor(), None
        if descriptor is not None:
            with contextlib.suppress(OSError):
                os.close(descriptor)

    def _own_descriptor(self) -> int | None:
        if self._held is None:
            return None
        descriptor, opened = self._held
        try:
            # A deleted file's inode is given out again, and the program may open our file too.
            if os.path.samestat(os.fstat(descriptor), opened) and _is_marked(descriptor):
                return descriptor
        except OSError:
            pass
        return None


def _is_marked(descriptor: int) -> bool:
    return not _MARK or not os.get_blocking(descriptor)

"""Making directories below a log directory that other users may share."""

import errno
import os
import stat
from pathlib import Path, PurePath

from gpumond.model.errors import GpumondError


def check_writable(logdir: Path) -> Path:
    """Raise if `logdir` can neither be written nor made. Gives the part of it that exists."""
    nearest = next(path for path in (logdir, *logdir.parents) if os.path.lexists(path))
    if not os.path.isdir(nearest):
        problem = f"{nearest} is not a directory"
    elif not os.access(nearest, os.W_OK | os.X_OK):
        problem = f"{nearest} is not writable"
    else:
        return nearest
    raise GpumondError(f"Cannot write logs to {logdir}: {problem}. Choose another log directory.")


def make_directory(logdir: Path, below: PurePath, *, exist_ok: bool = True) -> Path:
    """Make `logdir / below`, refusing any part of the path that another user could control.

    With `exist_ok=False` the last part must be new, which claims it for one writer.
    """
    logdir.mkdir(parents=True, exist_ok=True)
    path = logdir
    for part in below.parts:
        path = path / part
        try:
            path.mkdir(0o755)
        except FileExistsError:
            if not exist_ok and path == logdir / below:
                raise
            if _is_untrusted(path):
                cause = "It belongs to another user"
                raise PermissionError(errno.EACCES, cause, str(path)) from None
    return path


def is_of_another_user(path: Path) -> bool:
    """Whether it is another's, and not a directory that they share with this user."""
    if not hasattr(os, "geteuid") or path.lstat().st_uid == os.geteuid():
        return False
    can_write = os.path.isdir(path) and os.access(path, os.W_OK | os.X_OK)
    return _is_untrusted(path) or not can_write


def _is_untrusted(path: Path) -> bool:
    if not hasattr(os, "geteuid"):
        return False
    found, parent = path.lstat(), path.parent.stat()
    if found.st_uid in (0, os.geteuid()):
        return False
    open_to_all = parent.st_mode & stat.S_IWOTH and found.st_uid != parent.st_uid
    return bool(open_to_all) or stat.S_ISLNK(found.st_mode)

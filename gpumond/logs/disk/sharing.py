"""Telling whether several users log to one directory."""

import os
import stat
from pathlib import Path

from gpumond.logs.layout import JOBS


def is_shared(logdir: Path) -> bool:
    """Whether others may write to its jobs/, or to the one in which `gpumond run` made it."""
    candidates = [logdir / JOBS, logdir.parent]
    return any(_is_open(path) for path in candidates if path.name == JOBS.name)


def _is_open(directory: Path) -> bool:
    """Where there is an access list, the group's bits show the most that it grants."""
    if not hasattr(os, "geteuid"):
        return False
    found = directory.stat()
    return found.st_uid != os.geteuid() or bool(found.st_mode & (stat.S_IWGRP | stat.S_IWOTH))

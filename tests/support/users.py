"""Acting as another user, which takes root."""

import contextlib
import os
import tempfile
from pathlib import Path

import pytest

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root to act for another user")


@contextlib.contextmanager
def acting_as(uid):
    os.setresuid(uid, uid, 0)
    try:
        yield
    finally:
        os.setresuid(0, 0, 0)


@contextlib.contextmanager
def shared_logdir():
    """Outside pytest's directories, which other users cannot enter."""
    with tempfile.TemporaryDirectory() as name:
        Path(name).chmod(0o755)
        Path(name, "jobs").mkdir()
        yield Path(name)

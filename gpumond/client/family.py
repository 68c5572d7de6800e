"""Handing values down to the processes that multiprocessing starts, forked or spawned.

They travel as its authentication key does. Variables would reach unrelated programs too.
"""

import multiprocessing
import os
from typing import Any


def _heirlooms() -> dict[str, Any]:
    return getattr(multiprocessing.current_process(), "_config", {})


def bequeath(name: str, value: object) -> None:
    _heirlooms()[f"gpumond.{name}"] = os.getpid(), value


def inherited(name: str) -> Any:
    """What an ancestor bequeathed, or None."""
    pid, value = _heirlooms().get(f"gpumond.{name}", (None, None))
    return None if pid == os.getpid() else value

"""Passing values to the processes that multiprocessing starts, forked or spawned.

They travel as its authentication key does. Variables would reach unrelated programs too.
"""

import multiprocessing
import os
from typing import Any


def _inherited_values() -> dict[str, Any]:
    return getattr(multiprocessing.current_process(), "_config", {})


def is_child_starting() -> bool:
    """Whether this is a spawned child that is importing its script, and has yet to inherit."""
    return bool(getattr(multiprocessing.current_process(), "_inheriting", False))


def pass_to_children(name: str, value: object) -> None:
    _inherited_values()[f"gpumond.{name}"] = os.getpid(), value


def inherited(name: str) -> Any:
    """What an ancestor passed on, or None."""
    pid, value = _inherited_values().get(f"gpumond.{name}", (None, None))
    return None if pid == os.getpid() else value

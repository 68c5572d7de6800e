"""Processes that live on after their work, and may be ended without notice at any time."""

import contextlib
import multiprocessing
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from gpumond.client.cuda.torch_calls import loader_worker
from gpumond.client.process.threads import stack_of

_POOL_WORKER = "multiprocessing.pool", "worker"


def main_stack() -> Iterator[FrameType]:
    """The main thread's frames, innermost first.

    Its own and its caller's are left out. A frame that held itself would keep all the program's
    variables alive until a garbage collection.
    """
    main = threading.main_thread().ident or 0
    frame = sys._getframe(2) if threading.get_ident() == main else sys._current_frames().get(main)
    return iter(()) if frame is None else (each for each, _ in traceback.walk_stack(frame))


def is_at_prompt() -> bool:
    """Whether this is a notebook or an interactive Python that runs nothing of its user's."""
    if not hasattr(sys, "ps1"):
        return False
    users = vars(sys.modules["__main__"])
    main = threading.main_thread().ident or 0
    return not any(frame.f_globals is users for frame in stack_of(main))


def is_daemon() -> bool:
    """Whether this process is terminated when its parent ends, or by Ray when its task does.

    A DataLoader stops its own.
    """
    is_ray_worker = "RAY_RAYLET_PID" in os.environ and sys.argv[0].endswith("default_worker.py")
    return (multiprocessing.current_process().daemon or is_ray_worker) and loader_worker() is None


def call_when_task_ends(callback: Callable[[], None]) -> bool:
    """In a worker of a `multiprocessing.Pool`, call back before each result is sent.

    The pool may be terminated as soon as it has that result. Only the first callback is kept.
    False in any other process.
    """
    for frame in main_stack():
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) == _POOL_WORKER:
            results = frame.f_locals["outqueue"]
            # The worker has bound `put` already. Under this lock it would hold up all the others.
            lock = results._wlock or contextlib.nullcontext()
            if not isinstance(lock, _LockAfterCall):
                results._wlock = _LockAfterCall(callback, lock)
            return True
    return False


class _LockAfterCall:
    def __init__(self, callback: Callable[[], None], lock: Any) -> None:
        self._callback = callback
        self._lock = lock

    def __enter__(self) -> None:
        self._callback()
        self._lock.__enter__()

    def __exit__(self, *error: object) -> None:
        self._lock.__exit__(*error)

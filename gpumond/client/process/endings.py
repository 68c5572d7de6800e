"""Telling whether a program ended well. Python shows its exit handlers no exit status."""

import contextlib
import os
import sys
import threading
from collections.abc import Callable
from types import FrameType

from gpumond.client.process.idle import main_stack
from gpumond.client.process.inherit import is_child_starting
from gpumond.model.points import Ending

# Each keeps a child's status in `exitcode`. Only the second is there while it imports its script.
_AROUND_A_CHILD = {
    ("multiprocessing.process", "_bootstrap"),
    ("multiprocessing.spawn", "spawn_main"),
}

_child_frame: FrameType | None = None
_parents_error: BaseException | None = None  # which it was handling when it forked


class SeenError:
    """Knows an error again without holding it, which would hold its frames' tensors.

    A later error may get its id, but not its dictionary, which leads to no frame.
    """

    def __init__(self, error: BaseException | None = None) -> None:
        self._attributes = None if error is None else vars(error)

    def matches(self, error: BaseException) -> bool:
        return vars(error) is self._attributes


def failure_in(error: BaseException | None) -> BaseException | None:
    """None for an exception that is no failure. Of an exit, the error that it answers."""
    if error is _parents_error or isinstance(error, GeneratorExit):
        return None
    if isinstance(error, SystemExit):
        return None if error.code in (None, 0) else failure_in(error.__context__) or error
    return error


def fatal_failure() -> BaseException | None:
    """What has brought this process down, once that is certain."""
    if _child_frame is not None:
        return failure_in(SystemExit(_child_frame.f_locals.get("exitcode")))
    return uncaught_error()


def uncaught_error() -> BaseException | None:
    """What has ended the main thread. Any thread may ask."""
    trace = getattr(sys, "last_traceback", None)
    # A prompt goes on after an error, and pytest leaves here those that it has caught.
    is_uncaught = trace is not None and trace.tb_frame.f_back is None and not hasattr(sys, "ps1")
    return getattr(sys, "last_value", None) if is_uncaught else None


def failure_under_way() -> BaseException | None:
    """At exit. Before Python 3.13, a child of multiprocessing is then still handling its error."""
    return failure_in(sys.exc_info()[1]) or fatal_failure()


def call_before_exit(callback: Callable[[], None]) -> None:
    """Once the main thread is done. In `atexit` it would be too late to start a thread."""
    with contextlib.suppress(RuntimeError):  # that time has come already
        threading._register_atexit(callback)  # type: ignore[attr-defined]


def ending_of(failure: BaseException | None) -> Ending:
    if isinstance(failure, SystemExit):
        return Ending(f"status {int(failure.code) if isinstance(failure.code, int) else 1}")
    return Ending(None if failure is None else type(failure).__name__)


def call_when_child_ends(at_exit: Callable[[], None]) -> None:
    """multiprocessing's forked children leave by `os._exit`, which skips `atexit`."""
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing is None:
        return
    is_importing = is_child_starting()
    if is_importing or multiprocessing.parent_process() is not None:
        from multiprocessing import util

        _watch_child()
        if is_importing:  # a child that has imported its script may yet drop all finalizers
            util.register_after_fork(at_exit, call_when_child_ends)
        else:
            util.Finalize(None, at_exit, exitpriority=100)


def _watch_child() -> None:
    """In a child of multiprocessing, keep hold of the call that catches whatever ends it."""
    global _child_frame
    for frame in main_stack():
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) in _AROUND_A_CHILD:
            _child_frame = frame
            return


def _after_fork() -> None:
    global _parents_error
    _parents_error = sys.exc_info()[1]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)

"""Telling whether a program ended well. Python shows its exit handlers no exit status."""

import sys
import threading
import traceback
from types import FrameType

from gpumond.model.points import Ending

_child_frame: FrameType | None = None


def failure_in(error: BaseException | None) -> BaseException | None:
    """None for an exception that is no failure. Of an exit, the error that it answers."""
    if isinstance(error, SystemExit):
        return None if error.code in (None, 0) else failure_in(error.__context__) or error
    return None if isinstance(error, StopIteration | StopAsyncIteration | GeneratorExit) else error


def ending_of(failure: BaseException | None) -> Ending:
    if isinstance(failure, SystemExit):
        return Ending(f"status {failure.code if isinstance(failure.code, int) else 1}")
    return Ending(None if failure is None else type(failure).__name__)


def failure_at_exit() -> BaseException | None:
    """For an exit handler."""
    if _child_frame is None:
        return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    # multiprocessing runs the handlers with the exception under way or, in later Pythons, once it
    # has made a status of it.
    return failure_in(sys.exc_info()[1] or SystemExit(_child_frame.f_locals.get("exitcode")))


def watch_child() -> None:
    """In a child of multiprocessing, keep hold of the call that catches whatever ends it."""
    global _child_frame
    innermost = sys._current_frames().get(threading.main_thread().ident or 0)
    for frame, _ in traceback.walk_stack(innermost):
        place = frame.f_globals.get("__name__"), frame.f_code.co_name
        if place == ("multiprocessing.process", "_bootstrap"):
            _child_frame = frame
            return

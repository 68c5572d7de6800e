"""Looking at another thread's stack, without holding on to any of it.

A frame that we held while its function returned would keep that function's variables alive. A
generator among them would then leave its `torch.no_grad()` late, or on our thread. So each look is
one call that runs no Python, in which the GIL cannot change hands, and it gives only plain values.
"""

import ctypes
import gc
import sys
from collections.abc import Collection, Iterator
from itertools import accumulate, chain, compress, repeat, starmap, takewhile
from operator import attrgetter, methodcaller
from types import CodeType, FrameType
from typing import Any, NamedTuple


class Frame(NamedTuple):
    """Where a frame stood. The names are a real frame's, so that either serves."""

    f_code: CodeType
    f_lasti: int
    f_lineno: int | None
    f_globals: dict[str, Any]


# Reading `f_code` would call the program's audit hooks, which are Python. filelock has one.
_code_of = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(
    ("PyFrame_GetCode", ctypes.pythonapi)
)


def stack_of(thread: int) -> list[Frame]:
    """Innermost first. Empty if there is no such thread."""
    frames: list[FrameType] = []
    others = (map(attrgetter(name), frames) for name in Frame._fields[1:])
    rows = zip(map(_code_of, frames), *others, strict=False)
    return list(map(Frame._make, _holding(thread, frames, rows)))


def owners_in(thread: int, methods: Collection[CodeType]) -> list[Any]:
    """The `self` of each call of these methods that is under way, innermost first."""
    frames: list[FrameType] = []
    wanted = compress(frames, map(methods.__contains__, map(_code_of, frames)))
    variables = map(attrgetter("f_locals"), wanted)
    return _holding(thread, frames, map(methodcaller("get", "self"), variables))


def running_threads() -> list[int]:
    """Those that are in Python code, even if Python did not start them."""
    return _at_once(chain.from_iterable(_calling(sys._current_frames)))


def _holding(thread: int, frames: list[FrameType], values: Iterator[Any]) -> list[Any]:
    """Takes `values` while `frames` holds the thread's."""
    return _at_once(chain(_doing(frames.extend, _frames(thread)), values, _doing(frames.clear)))


def _frames(thread: int) -> Iterator[Any]:
    """It does nothing until it is iterated, and holds nothing once it has ended."""
    innermost = map(methodcaller("get", thread), _calling(sys._current_frames))
    return takewhile(bool, accumulate(chain(innermost, repeat("f_back")), getattr))


def _at_once(values: Iterator[Any]) -> list[Any]:
    """A garbage collection would run Python. Before 3.11.9, it can also deadlock in there."""
    if not gc.isenabled():
        return list(values)
    try:
        return list(chain(_doing(gc.disable), values, _doing(gc.enable)))
    except BaseException:
        gc.enable()
        raise


def _calling(function: Any, *args: object) -> Iterator[Any]:
    return starmap(function, [args])


def _doing(function: Any, *args: object) -> Iterator[Any]:
    return filter(None, _calling(function, *args))

"""Telling whether a step's loop is still running, or was left with the step open.

An iterator cannot tell: it is suspended in both cases. The program's stack can.
"""

import dis
import functools
import itertools
import sys
import traceback
from types import CodeType, FrameType

Origin = dict[tuple[int, CodeType], int]
"""The frames that began a step, by id and code, and the instruction that each was at.

The frames themselves would keep their variables alive.
"""


def origin_here() -> Origin:
    return {(id(frame), frame.f_code): frame.f_lasti for frame in _callers()}


def origin_of_call() -> Origin:
    """Only the frame that called our caller, which is cheap enough for every step."""
    frame = sys._getframe(2)
    return {(id(frame), frame.f_code): frame.f_lasti}


def is_in_loop_of(origin: Origin) -> bool:
    """Whether the innermost frame of `origin` that still runs has stayed in the loop it was in."""
    for each in _callers():
        if (began_at := origin.get((id(each), each.f_code))) is not None:
            around = [loop for loop in _loops(each.f_code) if began_at in loop]
            return bool(around) and each.f_lasti in max(around, key=lambda loop: loop.start)
    return False


def _callers() -> list[FrameType]:
    """Innermost first, without our own, whose ids come again and again."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return [frame for frame in frames if frame.f_globals.get("__package__") != __package__]


@functools.lru_cache(maxsize=64)
def _loops(code: CodeType) -> list[range]:
    """The instructions of each loop, from where its jumps lead back to, until its end."""
    instructions = list(dis.get_instructions(code))
    if sys.version_info >= (3, 12):  # exception handlers come last, and jump back without looping
        instructions = [*itertools.takewhile(lambda i: i.opname != "PUSH_EXC_INFO", instructions)]
    jumps = (each for each in instructions if each.opcode in dis.hasjrel + dis.hasjabs)
    ends = {jump.argval: jump.offset for jump in jumps if jump.argval < jump.offset}
    ends |= {each.offset: each.argval for each in instructions if each.opname == "FOR_ITER"}
    return [range(start, end) for start, end in ends.items()]

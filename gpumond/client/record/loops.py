"""Telling whether a step's loop is still running, or was left with the step open.

An iterator cannot tell: it is suspended in both cases. The program's stack can.
"""

import dis
import functools
import inspect
import itertools
import sys
from collections.abc import Callable
from types import CodeType, FrameType

Stack = dict[tuple[int, CodeType], int]
"""Frames by id and code, innermost first, and the instruction that each was at.

The frames themselves would keep their variables alive.
"""

StillRuns = Callable[[], bool]
"""Whether the program is still in the loop that began a step."""

_FIRST_INSTRUCTION_BYTES = 3  # and up to its cache, where Python 3.12 may say that it is
_GENERATOR = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR


def stack_here(depth: int = 64) -> Stack:
    """From our caller's caller. Beyond a script or a notebook's cell, no loop is the program's."""
    stack: Stack = {}
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and len(stack) < depth:
        stack[id(frame), frame.f_code] = frame.f_lasti
        frame = None if frame.f_code.co_name == "<module>" else frame.f_back
    return stack


def is_in_loop(began: Stack, made: Stack) -> bool:
    """Whether we are in the innermost loop around where a step `began`.

    A loop within which the step's iterator was `made` is one around the step's own.
    """
    now = stack_here()
    for frame, instruction in began.items():
        loops = [loop for loop in _loops(frame[1]) if instruction in loop]
        loop = max(loops, key=lambda loop: loop.start, default=range(0))
        if loop and frame in now:  # a progress bar makes its iterator at the loop's very start
            return now[frame] in loop and made.get(frame, -1) not in loop[_FIRST_INSTRUCTION_BYTES:]
        if loop and not frame[1].co_flags & _GENERATOR:  # it has returned; a progress bar has not
            return False
    return False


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

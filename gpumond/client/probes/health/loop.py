"""Telling whether a thread is still in its training loop. Its last step may stay open for ever."""

import dis
import inspect
from collections.abc import Iterator
from types import CodeType

from gpumond.client.probes.calls import Call, Calls
from gpumond.client.probes.frames import package_of
from gpumond.client.record.loops import _loops

_NO_TRAINING_LOOP = ("torch", "gpumond", "(standard)")


class TrainingLoop:
    """The loops of the program's code that lie around a step's end."""

    def __init__(self) -> None:
        self.at_step_end: Calls | None = None

    def holds(self, calls: Calls) -> bool:
        """Until a step has ended, any loop may be the one."""
        if self.at_step_end is None:
            return any(any(_loops_around(call)) for call in _in_program(calls))
        return any(
            call.code is code and call.instruction in loop
            for code, loop in _training_loops(self.at_step_end)
            for call in calls
        )


def _training_loops(at_step_end: Calls) -> Iterator[tuple[CodeType, range]]:
    """In the callers, a `for` goes through epochs. A `while` may wait for work, as a server's."""
    is_caller = False
    for call in _in_program(at_step_end):
        loops = list(_loops_around(call))
        for loop in loops:
            is_for = dis.opname[call.code.co_code[loop.start]] == "FOR_ITER"
            if not is_caller or (call.is_own and is_for):
                yield call.code, loop
        is_caller |= call.is_own and bool(loops)


def _in_program(calls: Calls) -> Iterator[Call]:
    """Beyond a script or a notebook's cell, no loop is the program's."""
    for call in calls:
        is_generator = call.code.co_flags & inspect.CO_GENERATOR
        if package_of(call.code.co_filename) not in _NO_TRAINING_LOOP and (
            call.is_own or not is_generator
        ):
            yield call
        if call.code.co_name == "<module>":
            return


def _loops_around(call: Call) -> Iterator[range]:
    return (loop for loop in _loops(call.code) if call.instruction in loop)

"""Marking in torch's trace which line of the user's code is running.

torch's own stacks give only the line on which each function begins.
"""

import inspect
import sys
from types import FrameType
from typing import Any

import torch

from gpumond.client.probes import frames
from gpumond.model.locations import Location
from gpumond.model.trace_marks import line_mark

# The public one is an operator: dispatch modes see it, and a graph being traced takes it in.
_record = getattr(torch._C._profiler, "_RecordFunctionFast", torch.profiler.record_function)  # noqa: SLF001


class LineMarks:
    """Traces the calling thread between `start` and `stop`, unless a debugger already does."""

    def __init__(self) -> None:
        self._is_on = False
        self._tracer: Any = self._trace
        if "torch._dynamo" in sys.modules:  # which would compile the tracer with the model
            uncompiled: Any = torch.compiler.disable
            self._tracer = uncompiled(self._trace)

    def start(self) -> None:
        if sys.gettrace() is not None:
            return
        self._is_on = True
        here = inspect.currentframe()
        for frame in filter(frames.is_own, frames.outwards(here)):
            frame.f_trace = self._tracer
        _mark(frames.own_location(here))
        sys.settrace(self._tracer)

    def stop(self) -> None:
        if sys.gettrace() is self._tracer:
            sys.settrace(None)
        self._is_on = False

    def _trace(self, frame: FrameType, event: str, arg: object) -> Any:
        if not self._is_on or (event == "call" and not frames.is_own(frame)):
            frame.f_trace = None
            return None
        if event == "line":
            _mark(frames.location_of(frame))
        elif event == "return":
            _mark(frames.own_location(frame.f_back))
        return self._tracer


def _mark(location: Location | None) -> None:
    with _record(line_mark(location)):
        pass

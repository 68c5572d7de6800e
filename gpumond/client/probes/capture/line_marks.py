"""Marking in torch's trace which line of the user's code is running.

torch's own stacks give only the line on which each function begins.
"""

import inspect
import sys
from collections import Counter
from collections.abc import Callable
from types import FrameType
from typing import Any

from gpumond.client.cuda.profiler_calls import mark_maker
from gpumond.client.cuda.torch_calls import loaded_torch
from gpumond.client.probes import frames
from gpumond.client.warnings import Warnings
from gpumond.model.locations import Location
from gpumond.model.trace_marks import line_mark

_MOST_MARKS = 1000  # of one line in a step, or a loop of plain Python would flood the trace


class LineMarks:
    """Traces the calling thread between `start` and `stop`, unless a debugger already does."""

    def __init__(
        self, warnings: Warnings | None = None, at_each_line: Callable[[], None] = lambda: None
    ) -> None:
        self.own_files: set[str] = set()
        self.events = 0  # of this step: all Python calls, and the lines of the user's code
        self._warnings = warnings or Warnings()
        self._at_each_line = at_each_line
        self._is_on = False
        self._counts: Counter[tuple[str, int]] = Counter()
        self._new_mark = mark_maker()
        self._tracer: Any = self._trace
        if "torch._dynamo" in sys.modules:  # which would compile the tracer with the model
            self._tracer = loaded_torch().compiler.disable(self._trace)

    def start(self) -> None:
        """Again at each step."""
        if sys.gettrace() not in (None, self._tracer):
            return
        self._is_on, self.events = True, 0
        self._counts.clear()
        here = inspect.currentframe()
        for frame in filter(frames.is_own, frames.outwards(here)):
            frame.f_trace = self._tracer
        self._mark(frames.own_location(here))
        sys.settrace(self._tracer)

    def stop(self) -> None:
        self._is_on = False
        if sys.gettrace() is self._tracer:
            sys.settrace(None)
        for frame in frames.outwards(inspect.currentframe()):
            if frame.f_trace is self._tracer:
                frame.f_trace = None

    def _trace(self, frame: FrameType, event: str, arg: object) -> Any:
        self.events += 1
        try:
            if self._is_on and (event != "call" or frames.is_own(frame)):
                self._follow(frame, event)
                return self._tracer if self._is_on else None
        except Exception as error:  # noqa: BLE001 - Python would raise it in the traced line
            self._is_on = False
            self._warnings.failed("mark the lines of a capture", error)
        frame.f_trace = None
        return None

    def _follow(self, frame: FrameType, event: str) -> None:
        if event == "line":
            self._at_each_line()
            if self._is_due(frame):
                self._mark(frames.location_of(frame))
        elif event == "return" and (frame.f_back is None or self._is_due(frame.f_back)):
            self._mark(frames.own_location(frame.f_back))

    def _is_due(self, frame: FrameType) -> bool:
        line = frame.f_code.co_filename, frame.f_lineno
        self._counts[line] += 1
        return self._counts[line] <= _MOST_MARKS or not frames.is_own(frame)

    def _mark(self, location: Location | None) -> None:
        if location is not None:
            self.own_files.add(location.file)
        with self._new_mark(line_mark(location)):
            pass

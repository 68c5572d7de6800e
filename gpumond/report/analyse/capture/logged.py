"""The captures that a rank has logged."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from gpumond.logs.capture_files import is_trace_name
from gpumond.model.captures import MOST_STEPS, Capture, CaptureNote
from gpumond.model.errors import GpumondError
from gpumond.model.points import Point
from gpumond.report.analyse.capture.summary import summarize_trace

_CAPTURES_KEPT = 64


class CaptureLog:
    """Of a capture's notes the last counts, and of the captures the latest are kept."""

    def __init__(self) -> None:
        self.problems: list[str] = []  # why some were not made, or cannot be shown
        self._notes: dict[str, tuple[float, CaptureNote]] = {}  # by trace

    def add(self, wall_time: float, note: CaptureNote) -> None:
        if note.trace is None or not is_trace_name(note.trace):
            self._add_problem(note.problem or "its record names no trace")
            return
        first_time, _ = self._notes.get(note.trace, (wall_time, None))
        self._notes[note.trace] = first_time, note
        if len(self._notes) > _CAPTURES_KEPT:
            del self._notes[next(iter(self._notes))]

    def captures(self, rank: int, runs: Sequence[Path]) -> Iterator[tuple[float, Capture]]:
        """Each with its time. Where the job left no summary, that is made from the trace."""
        for name, (wall_time, note) in self._notes.items():
            trace = next((run / name for run in runs if (run / name).is_file()), None)
            try:
                summary = note.summary or _summary_of(trace, note)
            except GpumondError as error:
                self._add_problem(str(error).rstrip("."))
                continue
            capture = replace(
                summary,
                trace=str(trace or runs[-1] / name),
                rank=rank,
                first_step=note.first_step,
                pause_ms=note.pause_ms,
                memory=note.memory,
            )
            yield wall_time, capture

    def _add_problem(self, problem: str) -> None:
        if problem not in self.problems and len(self.problems) < _CAPTURES_KEPT:
            self.problems.append(problem)


class RssWithoutCaptures:
    """The profiler keeps some of the memory that it takes, which is no leak of the program's."""

    def __init__(self) -> None:
        self._kept_mib = 0.0
        self._before_mib: float | None = None  # the last reading, without what is shared
        self._captured_step: int | None = None  # the last, until there is a reading after it

    def corrected(self, point: Point) -> Point:
        if point.captured_s is not None:
            self._captured_step = point.steps.last if point.steps else self._captured_step
            return point
        if not (point.at_step_end and point.rss_mib):
            return point
        own_mib = point.rss_mib - (point.shared_mib or 0)
        if self._captured_step is not None:
            if 0 <= self._captured_step - (point.read_after_step or 0) <= 2 * MOST_STEPS:
                return replace(point, rss_mib=None)  # it is of a step before the capture's end
            self._kept_mib += max(own_mib - (self._before_mib or own_mib), 0.0)
        self._before_mib, self._captured_step = own_mib, None
        return replace(point, rss_mib=point.rss_mib - self._kept_mib) if self._kept_mib else point


def _summary_of(trace: Path | None, note: CaptureNote) -> Capture:
    if trace is None:
        raise GpumondError(f"its trace, {note.trace}, is gone")
    return summarize_trace(trace, steps=note.steps)

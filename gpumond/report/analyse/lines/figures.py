"""A step's dearest lines. Their fields are keys of the JSON, which docs/report.md defines."""

from collections import defaultdict
from dataclasses import dataclass

from gpumond.model.locations import Location
from gpumond.model.probes import Stack
from gpumond.report.analyse.lines.idle import LineAccount

_LINES_LISTED = 10
_LEAST_SHARE = 0.01


@dataclass(frozen=True)
class LineFigures:
    location: Location
    call: str | None  # what it mostly calls
    ms_per_step: float  # on the host
    idle_ms_per_step: float
    samples: int


def line_figures(lines: LineAccount) -> list[LineFigures]:
    """Those that leave the GPU idle for the longest come first."""
    by_line: dict[Location, list[Stack]] = defaultdict(list)
    for stack in lines.stacks:
        if stack.location:
            by_line[stack.location].append(stack)
    spots = {line: lines.spot(stacks) for line, stacks in by_line.items()}
    figures = [
        LineFigures(line, spot.call or None, spot.ms, spot.idle_ms, spot.samples)
        for line, spot in spots.items()
        if spot.ms >= _LEAST_SHARE * lines.step_ms
    ]
    figures.sort(key=lambda line: (line.idle_ms_per_step, line.ms_per_step), reverse=True)
    return figures[:_LINES_LISTED]

"""Keeping a bounded number of a chart's dots, however many there are."""

import math
from collections.abc import Iterator

Dot = tuple[float, float]
"""A time and a value."""


class Curve:
    """A line for a chart. Each slice of time keeps its lowest and highest dot, so spikes stay."""

    _SLICES = 1000
    _GAP_IN_SPANS = 3

    def __init__(self) -> None:
        self._slice_s = 0.01
        self._span_s = 0.0
        self._extremes: dict[int, tuple[Dot, Dot]] = {}

    def __bool__(self) -> bool:
        return bool(self._extremes)

    def add(self, wall_time: float, value: float, span_s: float = math.inf) -> None:
        """`span_s` is how long the value stands for: no line is drawn over a much longer gap."""
        self._span_s = max(self._span_s, span_s)
        self._put((wall_time, value))
        while len(self._extremes) > self._SLICES:
            extremes, self._extremes = self._extremes, {}
            self._slice_s *= 2
            for low, high in extremes.values():
                self._put(low)
                self._put(high)

    def dots(self) -> Iterator[tuple[float, float | None]]:
        """In the order of time, with None for a gap."""
        gap_s, before = self._GAP_IN_SPANS * max(self._span_s, self._slice_s), math.inf
        for wall_time, value in sorted({dot for pair in self._extremes.values() for dot in pair}):
            if wall_time - before > gap_s:
                yield before, None
            yield wall_time, value
            before = wall_time

    def _put(self, dot: Dot) -> None:
        index = int(dot[0] / self._slice_s)
        low, high = self._extremes.get(index, (dot, dot))
        self._extremes[index] = dot if dot[1] < low[1] else low, dot if dot[1] > high[1] else high

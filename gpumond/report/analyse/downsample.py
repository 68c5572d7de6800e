"""Keeping values over time in bounded memory, however many there are."""

import itertools
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence

TRENDED = "utilization", "clocks/sm_mhz", "temperature/celsius", "power/watts"

Dot = tuple[float, float]
"""A time and a value."""


class Curve:
    """A line for a chart. Each slice of time keeps its lowest and highest dot, so spikes stay."""

    _SLICES = 1000
    _GAP_IN_SPANS = 3
    _NEIGHBOURS = 5
    _SHORTEST_SPAN_S = 1.0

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
        """In the order of time, with None for a gap: a pause far longer than those around it."""
        dots = sorted({dot for pair in self._extremes.values() for dot in pair})
        pauses_s = [after[0] - before[0] for before, after in itertools.pairwise(dots)]
        for number, dot in enumerate(dots):
            yield dot
            near = pauses_s[max(number - self._NEIGHBOURS, 0) : number + self._NEIGHBOURS + 1]
            if number < len(pauses_s) and pauses_s[number] > self._longest_pause_s(near):
                yield dot[0], None

    def _longest_pause_s(self, near_s: Sequence[float]) -> float:
        usual_s = min(max(statistics.median(near_s), self._SHORTEST_SPAN_S), self._span_s)
        return self._GAP_IN_SPANS * max(usual_s, self._slice_s)

    def _put(self, dot: Dot) -> None:
        index = int(dot[0] / self._slice_s)
        low, high = self._extremes.get(index, (dot, dot))
        self._extremes[index] = dot if dot[1] < low[1] else low, dot if dot[1] > high[1] else high


class Trend:
    """Means over time. Slices of time double in length as they grow many."""

    _SLICES = 256

    def __init__(self) -> None:
        self._slice_s = 0.5
        self._sums: dict[tuple[int, str], tuple[float, int]] = {}

    def add(self, wall_time: float, values: Mapping[str, float]) -> None:
        for tag in values.keys() & TRENDED:
            self._put((int(wall_time / self._slice_s), tag), values[tag], 1)
        while len(self._sums) > self._SLICES * len(TRENDED):
            sums, self._sums = self._sums, {}
            self._slice_s *= 2
            for (index, tag), (total, count) in sums.items():
                self._put((index // 2, tag), total, count)

    def mean(self, tag: str, since: float, until: float) -> float | None:
        indices = range(round(since / self._slice_s), round(until / self._slice_s))
        sums = [
            each for (index, name), each in self._sums.items() if name == tag and index in indices
        ]
        return sum(total for total, _ in sums) / sum(count for _, count in sums) if sums else None

    def _put(self, key: tuple[int, str], total: float, count: int) -> None:
        total_before, count_before = self._sums.get(key, (0.0, 0))
        self._sums[key] = total_before + total, count_before + count

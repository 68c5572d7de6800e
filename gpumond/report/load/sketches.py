"""What is kept of a series of any length."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Generic, TypeVar

T = TypeVar("T")

Dot = tuple[float, float]
"""A time and a value."""


class Thinned(Generic[T]):
    """Every item, or evenly spaced ones once there are more than `limit`."""

    def __init__(self, limit: int) -> None:
        self.items: list[T] = []
        self._limit = limit
        self._stride = 1
        self._seen = 0

    def add(self, item: T) -> None:
        if self._seen % self._stride == 0:
            self.items.append(item)
            if len(self.items) > self._limit:
                del self.items[1::2]
                self._stride *= 2
        self._seen += 1


class Trace:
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


@dataclass(slots=True)
class Batch:
    """Consecutive steps."""

    steps: int = 0
    ms: float = 0.0
    counts: dict[str, float] = field(default_factory=dict)

    def add(self, steps: int, ms: float, counts: Mapping[str, float]) -> None:
        self.steps += steps
        self.ms += ms
        for name, amount in counts.items():
            self.counts[name] = self.counts.get(name, 0) + amount


class Batches:
    """A run cut into at most 16 stretches. Their spread shows drift, which that of steps hides."""

    _LIMIT = 16

    def __init__(self) -> None:
        self.batches: list[Batch] = []
        self._size = 1
        self._room = 0

    def add(self, steps: int, ms: float, counts: Mapping[str, float]) -> None:
        if not self._room:
            if len(self.batches) == self._LIMIT:
                for first, second in zip(self.batches[::2], self.batches[1::2], strict=True):
                    first.add(second.steps, second.ms, second.counts)
                del self.batches[1::2]
                self._size *= 2
            self.batches.append(Batch())
            self._room = self._size
        self.batches[-1].add(steps, ms, counts)
        self._room -= 1

"""Pairing one stream's marks, as the GPU reaches them, into each region's times on it."""

from collections.abc import Sequence

from gpumond.client.cuda.clocks import Anchor, StreamClock
from gpumond.client.cuda.streams import Stream
from gpumond.client.record.marks import End, GpuRow, Start

_OVERLAPS_CHECKED = 64  # with more open on a stream, the earlier ones have been flagged already


class StreamReader:
    """Gives each region that has ended on a stream its `GpuTimes`."""

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self._clock = StreamClock(stream.device)
        self._began_ms: dict[Start, float | None] = {}  # of the regions that are open on it
        self._labelled: list[Start] = []  # among those, in order
        self._inner_ms: dict[Start, float] = {}
        self._away_ms: dict[Start, float] = {}
        self._overlapped: set[Start] = set()

    def read(self, anchor: Anchor | None) -> None:
        """Go as far as the GPU has come. Without an anchor there is no lag."""
        if times_ms := self._clock.read(self.stream.marks[1::2]):
            self._pair(times_ms, anchor and self._clock.origin(anchor))

    def give_up(self, until: float) -> bool:
        """Do without the times of the regions that ended until then. True if there were any."""
        marks = self.stream.marks[::2]
        ends = [n for n, mark in enumerate(marks, 1) if type(mark) is tuple and mark[1] <= until]
        if ends:
            self._clock.skip(self.stream.marks[1 : 2 * ends[-1] : 2])
            self._pair([None] * ends[-1], None)
        return bool(ends)

    def _pair(self, times_ms: Sequence[float | None], origin: float | None) -> None:
        marks = self.stream.marks[: 2 * len(times_ms) : 2]
        del self.stream.marks[: 2 * len(times_ms)]
        labelled = self._labelled
        for mark, time_ms in zip(marks, times_ms, strict=True):
            if type(mark) is not Start:
                mark[0].gpu = self._times(mark, time_ms, origin)
                continue
            self._began_ms[mark] = time_ms
            if mark.node.label is not None:
                if labelled and labelled[-1] is not mark.parent:
                    self._flag_overlaps(mark)
                labelled.append(mark)

    def _times(self, end: End, ended_ms: float | None, origin: float | None) -> GpuRow:
        start, ended, host_ms, _, _ = end
        began_ms, inner_ms = self._began_ms.pop(start), self._inner_ms.pop(start, 0.0)
        # A phase on another stream keeps this one waiting for as long as it does the host.
        host_away_ms = (ended - start.began) * 1e3 - host_ms
        away_ms = self._away_ms.pop(start, host_away_ms)
        is_labelled = start.node.label is not None
        overlapped = is_labelled and self._leave(start)
        if began_ms is None or ended_ms is None:
            return None, 0.0, 0.0, None, overlapped
        if (ms := ended_ms - began_ms - away_ms) < 0.0:  # a call of `max` costs several times this
            ms = 0.0
        for outer in start.interrupts:
            if outer in self._began_ms:
                self._away_ms[outer] = self._away_ms.get(outer, 0.0) + ms
        around = start.interrupts[-1].parent if start.interrupts else start.parent
        if is_labelled and around is not None and around in self._began_ms:
            weighted_ms = ms * start.weight / around.weight
            self._inner_ms[around] = self._inner_ms.get(around, 0.0) + weighted_ms
        if origin is None:
            return ms, inner_ms, away_ms, None, overlapped
        if (lag_ms := ended_ms + (origin - ended) * 1e3) < 0.0:
            lag_ms = 0.0
        return ms, inner_ms, away_ms, lag_ms, overlapped

    def _leave(self, start: Start) -> bool:
        """Whether it shared the stream with a region that is neither inside it nor around it."""
        if self._labelled[-1] is start:
            self._labelled.pop()
        else:
            self._labelled.remove(start)
            self._overlapped.update((start, self._labelled[-1]))
        if start in self._overlapped:
            self._overlapped.remove(start)
            return True
        return False

    def _flag_overlaps(self, start: Start) -> None:
        others, around = set(self._labelled[-_OVERLAPS_CHECKED:]), start.parent
        while around is not None:
            others.discard(around)
            around = around.parent
        if others:
            self._overlapped.update(others, [start])

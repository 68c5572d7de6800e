"""Finished regions, made from marks in the order in which the regions ended."""

from collections import deque
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from gpumond.client.aggregate.gpu_times import credited_to
from gpumond.client.cuda.streams import Stream
from gpumond.client.record.marks import End, Mark, MemoryUse, Message, Outcome, Start, StepCounts
from gpumond.client.record.tree import Node

_NOT_ON_GPU = None, 0.0, 0.0, None, False


class FinishedRegion(NamedTuple):
    """One pass through a region. The first fields are its marks', and the last its `GpuTimes`."""

    node: Node
    stream: Stream | None
    weight: int
    outcome: Outcome
    step: int | None
    occurrence: int
    thread: int
    began: float
    ended: float
    memory: MemoryUse | None
    counts: Mapping[str, float] | None  # what `count()` was given, if it is a step
    host_ms: float
    host_inner_ms: float
    gpu_ms: float | None
    gpu_inner_ms: float
    gpu_away_ms: float
    lag_ms: float | None
    overlapped: bool


def finish(
    end: End, inner_ms: float = 0.0, counts: Mapping[str, float] | None = None
) -> FinishedRegion:
    start, ended, away_ms, outcome, memory = end
    host_ms = (ended - start.began) * 1e3 - away_ms
    fields = (
        start.node, start.stream, start.weight, outcome, start.step, start.occurrence, start.thread,
        start.began, ended, memory, counts, host_ms, inner_ms,
    )  # fmt: skip
    # A third of the cost of calling the class.
    return tuple.__new__(FinishedRegion, fields + (start.gpu or _NOT_ON_GPU))


class Finisher:
    """Holds marks until the GPU has reached them. Those inside a region come out before it."""

    def __init__(self) -> None:
        self.pending: deque[Mark] = deque()
        self._inner_ms: dict[Start, float] = {}  # of regions that have yet to come out
        self._counts: dict[Start, dict[str, float]] = {}
        self._inner_share = 0.0  # of the latest timed step, in the regions inside it

    def ready(self) -> Iterator[FinishedRegion | Node | Message]:
        pending, inner = self.pending, self._inner_ms
        while pending:
            mark = pending.popleft()
            if not isinstance(mark, tuple):
                yield mark
                continue
            if isinstance(mark, StepCounts):
                self._add_counts(mark)
                continue
            start, outcome = mark[0], mark[3]
            if start.stream is not None and start.gpu is None:
                pending.appendleft(mark)
                return
            if start.node.is_step:
                region = self._finish_step(mark)
            else:
                region = finish(mark, inner.pop(start, 0.0))
            if outcome == "cancelled" or start.node.label is None:
                continue
            around = credited_to(start)
            if around is not None and around.weight and outcome != "abandoned":
                inner[around] = inner.get(around, 0.0) + region.host_ms
            yield region

    def _finish_step(self, end: End) -> FinishedRegion:
        """A step that is only counted is taken to be divided like the last one that was timed."""
        start, ended, away_ms, _, _ = end
        host_ms = (ended - start.began) * 1e3 - away_ms
        if start.weight:
            inner_ms = self._inner_ms.pop(start, 0.0)
            if inner_ms and host_ms > 0 and start.node.site.phase is None:
                self._inner_share = inner_ms / host_ms
        else:
            inner_ms = host_ms * self._inner_share
        return finish(end, inner_ms, self._counts.pop(start, None))

    def _add_counts(self, mark: StepCounts) -> None:
        totals = self._counts.setdefault(mark.step, {})
        for name, amount in mark.counts.items():
            totals[name] = totals.get(name, 0) + amount

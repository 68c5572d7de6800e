"""Finished regions, made from marks in the order in which the regions ended."""

from collections.abc import Iterable, Iterator, Mapping
from operator import itemgetter
from typing import Any, NamedTuple

from gpumond.client.cuda.streams import Stream
from gpumond.client.record.marks import End, MemoryUse, Outcome, Start, StepCounts
from gpumond.client.record.tree import Node

_NOT_ON_GPU = None, 0.0, 0.0, None, False
_new_tuple = tuple.__new__  # a third of the cost of calling a named tuple's class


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
    gpu_ms: float | None  # None where it could not be read
    gpu_inner_ms: float  # in the regions inside it
    gpu_away_ms: float  # in the phases that interrupted it, which `gpu_ms` leaves out
    lag_ms: float | None
    overlapped: bool


def column(regions: Iterable[FinishedRegion], field: str) -> Iterator[Any]:
    return map(itemgetter(FinishedRegion._fields.index(field)), regions)


class Finisher:
    """Makes each end a finished region. It must get those inside a region before that region."""

    def __init__(self) -> None:
        self._inner_ms: dict[Start, float] = {}  # of regions that have yet to be finished
        self._counts: dict[Start, dict[str, float]] = {}
        self._inner_share = 0.0  # of the latest timed step, in the regions inside it

    def finish(self, end: End) -> FinishedRegion:
        start, ended, away_ms, outcome, memory = end
        node, inner, counts = start.node, self._inner_ms, None
        host_ms, inner_ms = (ended - start.began) * 1e3 - away_ms, inner.pop(start, 0.0)
        if node.is_step:
            counts = self._counts.pop(start, None)
            if not start.weight:  # taken to be divided like the last step that was timed
                inner_ms = host_ms * self._inner_share
            elif inner_ms and host_ms > 0 and node.site.phase is None:
                self._inner_share = inner_ms / host_ms
        around = start.interrupts[-1].parent if start.interrupts else start.parent
        if around and around.weight and node.label and (not outcome or outcome == "raised"):
            inner[around] = inner.get(around, 0.0) + host_ms
        gpu_ms, gpu_inner_ms, gpu_away_ms, lag_ms, overlapped = start.gpu or _NOT_ON_GPU
        fields = (
            node, start.stream, start.weight, outcome, start.step, start.occurrence, start.thread,
            start.began, ended, memory, counts, host_ms, inner_ms,
            gpu_ms, gpu_inner_ms, gpu_away_ms, lag_ms, overlapped,
        )  # fmt: skip
        return _new_tuple(FinishedRegion, fields)

    def add_counts(self, mark: StepCounts) -> None:
        totals = self._counts.setdefault(mark.step, {})
        for name, amount in mark.counts.items():
            totals[name] = totals.get(name, 0) + amount

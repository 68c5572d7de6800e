"""The figures of finished regions, held so that they can be summed by column."""

from collections.abc import Iterator
from operator import itemgetter
from typing import Any, NamedTuple

from gpumond.client.cuda.streams import Stream
from gpumond.client.record.marks import GpuRow, GpuTimes, MemoryUse, Outcome
from gpumond.client.record.tree import Node

BatchKey = tuple[Node, Stream | None, int, Outcome]
"""What the regions of a batch have in common: their place, stream, weight and outcome."""

Batch = list[Any]
"""A value for each of the `Columns`, for one region after another. It is flat, so that no object
is kept for a region, and a column is a slice."""


class Columns(NamedTuple):
    """A batch's figures, each with a value for each region."""

    began: list[float]
    ended: list[float]
    host_ms: list[float]
    host_inner_ms: list[float]
    memory: list[MemoryUse | None]
    gpu: list[GpuRow]  # only where the regions have a stream

    @classmethod
    def of(cls, batch: Batch) -> "Columns":
        width = len(cls._fields)
        return cls(*(batch[n::width] for n in range(width)))

    def part(self, regions: slice) -> "Columns":
        return Columns._make(column[regions] for column in self)

    def on_gpu(self, field: str) -> Iterator[Any]:
        """The column of a field of `GpuTimes`. `zip` would set off garbage collections."""
        return map(itemgetter(GpuTimes._fields.index(field)), self.gpu)

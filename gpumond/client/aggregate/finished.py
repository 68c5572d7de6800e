"""Finished regions, and batches of them that are summed by column."""

from typing import Any, NamedTuple

from gpumond.client.cuda.streams import Stream
from gpumond.client.record.marks import GpuTimes, MemoryUse, Outcome, Start
from gpumond.client.record.tree import Node


class FinishedRegion(NamedTuple):
    """The mark of a region's end, once the consumer has taken it. Nothing in it changes again."""

    start: Start
    ended: float
    host_ms: float
    outcome: Outcome
    memory: MemoryUse | None

    @property
    def gpu(self) -> GpuTimes:
        return GpuTimes(*self.start.gpu or ())


Likeness = tuple[Node, Stream | None, int, Outcome]
"""What the regions of a batch have in common: their place, stream, weight and outcome."""

Batch = list[Any]
"""The fields of finished regions that are alike, one region after another as they ended."""

ROW_LENGTH = len(FinishedRegion._fields)


def column(batch: Batch, field: str) -> list[Any]:
    return batch[FinishedRegion._fields.index(field) :: ROW_LENGTH]

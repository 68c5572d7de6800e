"""What has ended since the last point."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping

from gpumond.client.aggregate.batches import Batch, BatchKey, Columns
from gpumond.client.aggregate.totals import Totals
from gpumond.client.record.marks import Start
from gpumond.client.record.tree import Node
from gpumond.model.points import Steps

_MOST_VALUES = 24_576  # that wait to be summed: those of 4,096 timed regions


class Window:
    """Regions are summed in batches, and only when their totals are wanted."""

    def __init__(self) -> None:
        self.batches: dict[BatchKey, Batch] = defaultdict(list)  # not yet summed
        self.counted: list[Node] = []  # likewise, from the steps that are only counted
        self.first_step: Start | None = None
        self.began, self.ended = math.inf, -math.inf  # of what has been summed
        self._totals = Totals()
        self._counted_in_whole_steps = 0
        self._steps = self._last_number = self._slowest_number = 0
        self._last_ended = self._slowest_ms = -math.inf

    @property
    def is_empty(self) -> bool:
        return not (self.batches or self.counted or self._totals.regions or self._totals.throughput)

    def sum_if_large(self) -> None:
        if sum(map(len, self.batches.values())) + len(self.counted) >= _MOST_VALUES:
            self.totals()

    def training_step_ended(self, step: Start, ended: float, host_ms: float) -> Start:
        """Returns the window's first."""
        self._steps += 1
        self._last_number, self._last_ended = step.step or 0, ended
        self._counted_in_whole_steps = len(self.counted)
        if host_ms > self._slowest_ms:
            self._slowest_number, self._slowest_ms = self._last_number, host_ms
        if self.first_step is None:
            self.first_step = step
        return self.first_step

    def add_calls(self, calls: Mapping[Node, int]) -> None:
        self._totals.add_calls({n.site: count for n, count in calls.items() if n.label is not None})

    def add_counts(self, phase: str, seconds: float, counts: Mapping[str, float]) -> None:
        self._totals.throughput[phase].add(seconds, counts)

    def totals(self) -> Totals:
        batches = {batch_key: Columns.of(batch) for batch_key, batch in self.batches.items()}
        latest, whole = Totals.of(batches), self._counted_in_whole_steps
        for nodes, in_open_step in ((self.counted[:whole], False), (self.counted[whole:], True)):
            calls = {node.site: count for node, count in Counter(nodes).items()}
            latest.add_calls(calls, in_open_step=in_open_step)
        for regions in batches.values():
            self.began = min(self.began, min(regions.began))
            self.ended = max(self.ended, regions.ended[-1])
        self._totals.merge(latest)
        self.batches.clear()
        self.counted.clear()
        self._counted_in_whole_steps = 0
        return self._totals

    def steps(self, to_unix_time: float) -> Steps | None:
        if self.first_step is None:
            return None
        return Steps(
            first=self.first_step.step or 0,
            last=self._last_number,
            count=self._steps,
            began=self.first_step.began + to_unix_time,
            ended=self._last_ended + to_unix_time,
            slowest=self._slowest_number,
            slowest_ms=self._slowest_ms,
        )

"""What has ended since the last point."""

import math
from collections import Counter
from collections.abc import Mapping

from gpumond.client.aggregate.finished import FinishedRegion, column
from gpumond.client.aggregate.totals import Totals
from gpumond.client.record.tree import Node
from gpumond.model.points import Steps


class Window:
    """Regions are summed in batches, and only when their totals are wanted."""

    def __init__(self) -> None:
        self.regions: list[FinishedRegion] = []  # not yet summed
        self.counted: list[Node] = []  # likewise, from the steps that are only counted
        self.first_step: FinishedRegion | None = None
        self.began, self.ended = math.inf, -math.inf  # of what has been summed
        self._totals = Totals()
        self._counted_in_whole_steps = 0
        self._steps = 0
        self._last_step: FinishedRegion | None = None
        self._slowest_step: FinishedRegion | None = None

    @property
    def is_empty(self) -> bool:
        return not (self.regions or self.counted or self._totals.regions or self._totals.throughput)

    def training_step_ended(self, step: FinishedRegion) -> FinishedRegion:
        """Returns the window's first."""
        if self.first_step is None or self._slowest_step is None:
            self.first_step = self._slowest_step = step
        elif step.host_ms > self._slowest_step.host_ms:
            self._slowest_step = step
        self._last_step = step
        self._steps += 1
        self._counted_in_whole_steps = len(self.counted)
        return self.first_step

    def add_calls(self, calls: Mapping[Node, int]) -> None:
        self._totals.add_calls({n.site: count for n, count in calls.items() if n.label is not None})

    def add_counts(self, phase: str, seconds: float, counts: Mapping[str, float]) -> None:
        self._totals.throughput[phase].add(seconds, counts)

    def totals(self) -> Totals:
        batch, whole = Totals.of(self.regions), self._counted_in_whole_steps
        for nodes, in_open_step in ((self.counted[:whole], False), (self.counted[whole:], True)):
            calls = {node.site: count for node, count in Counter(nodes).items()}
            batch.add_calls(calls, in_open_step=in_open_step)
        self._totals.merge(batch)
        if self.regions:
            self.began = min(self.began, min(column(self.regions, "began")))
            self.ended = max(self.ended, self.regions[-1].ended)
        self.regions.clear()
        self.counted.clear()
        self._counted_in_whole_steps = 0
        return self._totals

    def steps(self, to_unix_time: float) -> Steps | None:
        first, last, slowest = self.first_step, self._last_step, self._slowest_step
        if first is None or last is None or slowest is None:
            return None
        return Steps(
            first=first.step or 0,
            last=last.step or 0,
            count=self._steps,
            began=first.began + to_unix_time,
            ended=last.ended + to_unix_time,
            slowest=slowest.step or 0,
            slowest_ms=slowest.host_ms,
        )

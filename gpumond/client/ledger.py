"""Turning finished spans into statistics. Only the resolver's thread writes here."""

import math
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence

from gpumond.client.gpus import Gpu
from gpumond.client.series import Series
from gpumond.client.spans import Span
from gpumond.client.tree import Node
from gpumond.model.points import Throughput
from gpumond.model.region_stats import MEMORY, RegionStats, Site

HISTORY_LENGTH = 10_000


class Errand:
    """Something for the ledger to do in its turn among the spans."""

    __slots__ = ("action",)
    end_event = None

    def __init__(self, action: Callable[["Ledger"], None]) -> None:
        self.action = action


def statistics(spans: Sequence[Span], weight: int) -> RegionStats:
    """Whole columns at a time, which costs a fraction of going span by span."""
    stats = RegionStats(calls=len(spans), raised=len([span for span in spans if span.raised]))
    if not weight:
        return stats
    on_gpu = [span for span in spans if span.gpu_ms is not None]
    stats.overlapped = len([span for span in spans if span.overlapped])
    stats.host_inner_ms = sum([span.host_inner_ms for span in spans])
    stats.gpu_inner_ms = sum([span.gpu_inner_ms for span in on_gpu])
    stats.host_ms.add_times([span.host_ms for span in spans], weight)
    stats.gpu_ms.add_times([span.gpu_ms or 0.0 for span in on_gpu], weight)
    stats.lag_ms.add_times([span.lag_ms for span in on_gpu if span.lag_ms is not None], weight)
    for use in [span.memory for span in spans if span.memory is not None]:
        for name in MEMORY:
            if (amount_mib := getattr(use, name)) is not None:
                getattr(stats, name).add(amount_mib, use.weight)
    return stats


class Ledger:
    """The totals and the history since the last reset. Hold `lock` to read them."""

    def __init__(self, series: Series) -> None:
        self.lock = threading.RLock()
        self.series = series
        self.totals: dict[Site, RegionStats] = defaultdict(RegionStats)
        self.throughput: dict[str, Throughput] = defaultdict(Throughput)
        self.history: deque[Span] = deque(maxlen=HISTORY_LENGTH)
        self._groups: dict[tuple[Node, Gpu | None, int], list[Span]] = defaultdict(list)
        self._step_ends: dict[str | None, float] = {}  # of the steps among those groups, by PATH
        self._counted_until: dict[str, float] = {}  # by phase

    def take(self, items: Iterable[Span | Errand]) -> None:
        """Take in spans in the order in which they ended: those inside before those around."""
        groups, remember = self._groups, self.history.append
        for span in items:
            if isinstance(span, Errand):
                span.action(self)
                continue
            node, weight = span.node, span.weight
            if node.label is None:
                continue
            groups[node, span.gpu, weight].append(span)
            if weight:
                remember(span)
                around = span.interrupts[-1].parent if span.interrupts else span.parent
                if around is not None:
                    around.host_inner_ms += span.host_ms * weight
                    if span.gpu_ms and around.lane is span.lane:
                        around.gpu_inner_ms += span.gpu_ms * weight
            if node.is_step:
                self._step_ended(span)
        self._fold()

    def add_calls(self, node: Node, calls: int) -> None:
        """Count occurrences of which nothing else is known."""
        if node.label is not None:
            self._add(node, None, RegionStats(calls=calls), whole=True)

    def count(self, phase: str, counts: Mapping[str, float], now: float, since: float) -> None:
        """Counts from outside any step took the time since the last count or step."""
        since = max(since, self._counted_until.get(phase, since))
        self._add_throughput(phase, counts, max(now - since, 0.0), now)

    def restart(self) -> None:
        """Go on in a new directory."""
        self._fold()
        self.series.restart()

    def clear(self, now: float) -> None:
        self.restart()
        self.totals.clear()
        self.throughput.clear()
        self.history.clear()
        self._counted_until = {"": now}

    def _step_ended(self, span: Span) -> None:
        site = span.node.site
        self._step_ends[site.path] = span.ended
        self._add_throughput(site.phase or "", span.counts or {}, span.host_ms / 1e3, span.ended)
        if site.phase is None and self.series.step_ended(span):
            self._fold()
            self.series.write_point()

    def _add_throughput(
        self, phase: str, counts: Mapping[str, float], seconds: float, until: float
    ) -> None:
        self._counted_until[phase] = until
        self.throughput[phase].add(seconds, counts)
        self.series.count(phase, seconds, counts)

    def _fold(self) -> None:
        for step_path in self._step_ends:
            self.series.chart.complete(step_path)
        for (node, gpu, weight), spans in self._groups.items():
            self.series.cover(spans[0].began, spans[-1].ended)
            whole = len(spans)
            if node.site.step is not None:
                step_end = self._step_ends.get(node.site.step, -math.inf)
                while whole and spans[whole - 1].ended > step_end:
                    whole -= 1
            if whole:
                self._add(node, gpu, statistics(spans[:whole], weight), whole=True)
            if whole < len(spans):
                self._add(node, gpu, statistics(spans[whole:], weight), whole=False)
        self._groups.clear()
        self._step_ends.clear()

    def _add(self, node: Node, gpu: Gpu | None, stats: RegionStats, *, whole: bool) -> None:
        """`whole` is false for calls in a step that has yet to end."""
        if stats.host_ms.measured:
            node.typical_ms = max(stats.host_ms.mean or 0.0, stats.gpu_ms.mean or 0.0)
        self.totals[node.site].merge(stats)
        self.series.add(gpu, node.site, stats, whole=whole)

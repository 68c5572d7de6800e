"""Summing finished regions. All statistics of the client come from here."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from gpumond.client.aggregate.batches import BatchKey, Columns
from gpumond.client.cuda.streams import Device
from gpumond.model.points import Throughput
from gpumond.model.region_stats import MEMORY, RegionStats, Site

Key = tuple[Device | None, Site]


def _add_batch(stats: RegionStats, batch_key: BatchKey, regions: Columns) -> None:
    node, stream, weight, outcome = batch_key
    calls = len(regions.ended)
    stats.calls += calls
    stats.raised += calls if outcome == "raised" else 0
    host_weight = 1 if node.is_step else weight  # under a budget, every step's host time is kept
    if not calls or outcome == "abandoned" or not host_weight:
        return
    stats.host_ms.add_times(regions.host_ms, host_weight)
    stats.host_inner_ms += sum(regions.host_inner_ms) * host_weight
    if stream is not None:
        stats.gpu_ms.add_times([ms for ms in regions.on_gpu("ms") if ms is not None], weight)
        stats.lag_ms.add_times([ms for ms in regions.on_gpu("lag_ms") if ms is not None], weight)
        stats.gpu_inner_ms += sum(regions.on_gpu("inner_ms")) * weight
        stats.overlapped += sum(regions.on_gpu("overlapped"))
    for use in filter(None, regions.memory):
        for name in MEMORY:
            if (amount_mib := getattr(use, name)) is not None:
                getattr(stats, name).add(amount_mib, use.weight)


class Totals:
    """The statistics of a stretch of a run, by device and site.

    A total per step needs whole steps. So the calls in a step that has yet to end are kept apart,
    in `in_open_step`, until the totals of a stretch in which it ends are merged in.
    """

    def __init__(self) -> None:
        self.regions: dict[Key, RegionStats] = defaultdict(RegionStats)  # as they first ended
        self.in_open_step: dict[Key, RegionStats] = defaultdict(RegionStats)
        self.throughput: dict[str, Throughput] = defaultdict(Throughput)  # by phase

    @classmethod
    def of(cls, batches: Mapping[BatchKey, Columns]) -> "Totals":
        totals = cls()
        step_ends: dict[str | None, float] = defaultdict(lambda: -math.inf)
        for (node, *_), steps in batches.items():
            if node.is_step:
                step_ends[node.site.path] = max(step_ends[node.site.path], steps.ended[-1])
                totals.throughput[node.site.phase or ""].seconds += sum(steps.host_ms) / 1e3
        for batch_key, regions in batches.items():
            node, stream, *_ = batch_key
            site, whole = node.site, len(regions.ended)
            while site.step and whole and regions.ended[whole - 1] > step_ends[site.step]:
                whole -= 1
            key = stream.device if stream else None, site
            _add_batch(totals.regions[key], batch_key, regions.part(slice(whole)))
            if whole < len(regions.ended):
                _add_batch(totals.in_open_step[key], batch_key, regions.part(slice(whole, None)))
        return totals

    def add_calls(self, calls: Mapping[Site, int], *, in_open_step: bool = False) -> None:
        """Count occurrences of which nothing else is known."""
        for site, count in calls.items():
            self.regions[None, site].calls += 0 if in_open_step else count
            if in_open_step:
                self.in_open_step[None, site].calls += count

    def merge(self, later: "Totals") -> None:
        ended = {
            s.path for (_, s), stats in later.regions.items() if s.kind == "step" and stats.calls
        }
        for key in [key for key in self.in_open_step if key[1].step in ended]:
            self.regions[key].merge(self.in_open_step.pop(key))
        for key, stats in later.regions.items():
            self.regions[key].merge(stats)
        for key, stats in later.in_open_step.items():
            self.in_open_step[key].merge(stats)
        for phase, counted in later.throughput.items():
            self.throughput[phase].add(counted.seconds, counted.counts)

    def outside_steps(self) -> "Totals":
        """Without the training steps, and all that was in them."""
        totals = Totals()
        totals.regions |= {k: s for k, s in self.regions.items() if not k[1].in_training_step}
        totals.in_open_step |= {
            key: stats for key, stats in self.in_open_step.items() if not key[1].in_training_step
        }
        totals.throughput |= {phase: each for phase, each in self.throughput.items() if phase}
        return totals

    def with_steps_only_counted(self, step_s: float) -> "Totals":
        """What they counted is taken to have needed `step_s` each, so that rates stay the same."""
        totals = self.outside_steps()
        for own, new in ((self.regions, totals.regions), (self.in_open_step, totals.in_open_step)):
            new |= {key: RegionStats(stats.calls) for key, stats in own.items() if key not in new}
        if "" in self.throughput:
            totals.throughput[""].add(self.training_steps * step_s, self.throughput[""].counts)
        return totals

    @property
    def training_steps(self) -> int:
        regions = self.regions.items()
        return sum(s.calls for (_, site), s in regions if site.kind == "step" and not site.phase)

    @property
    def training_s(self) -> float:
        return self.throughput[""].seconds if "" in self.throughput else 0.0

    def all_regions(self) -> Iterator[tuple[Key, RegionStats]]:
        """Those in open steps too, so a key may come twice."""
        yield from self.regions.items()
        yield from self.in_open_step.items()


def merged(*stretches: Totals) -> Totals:
    totals = Totals()
    for stretch in stretches:
        totals.merge(stretch)
    return totals


def regrouped(
    regions: Iterable[tuple[Key, RegionStats]], new_key: Callable[[Device | None, Site], Any]
) -> dict[Any, RegionStats]:
    """Merges the statistics that have the same new key. Those without calls only keep the order."""
    groups: dict[Any, RegionStats] = defaultdict(RegionStats)
    for (device, site), stats in regions:
        groups[new_key(device, site)].merge(stats)
    return {key: stats for key, stats in groups.items() if stats.calls}

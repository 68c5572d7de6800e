"""A rank's mean training step, region by region."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field

from gpumond.model.region_stats import Measure, RegionStats, Site
from gpumond.report.analyse.steps.log import StepLog
from gpumond.report.analyse.steps.series import merged

_ON_GPU_SHARE = 0.5
_LEAD_SHARE = 0.05
NO_LAG_MS = 0.1  # an idle GPU reaches an event within some hundredths of a millisecond
STARVED_LAG = 0.15  # of a region's time


@dataclass(eq=False)
class Part:
    """A region of the step, or the step itself. Times are per step."""

    site: Site
    stats: RegionStats
    steps: int
    on_gpu: bool  # whether the step's clock is the GPU's
    children: list["Part"] = field(default_factory=list)  # in the order in which they run
    scale: float = 1.0  # the few steps that a budget times are slowed by that

    @property
    def path(self) -> str:
        return self.site.path

    @property
    def may_hold_collective(self) -> bool:
        """Whether a rank may wait in it for the others. DDP reduces gradients in backward."""
        return self.site.role in ("collective", "backward")

    @property
    def calls(self) -> float:
        return self.stats.calls / self.steps

    @property
    def times(self) -> Measure:
        """Of single calls, on the step's clock."""
        return self.stats.gpu_ms if self.on_gpu and self.stats.gpu_ms.weight else self.stats.host_ms

    @property
    def ms(self) -> float:
        return (self.times.mean or 0.0) * self.calls * (1.0 if self.on_gpu else self.scale)

    @property
    def host_ms(self) -> float:
        return (self.stats.host_ms.mean or 0.0) * self.calls * self.scale

    @property
    def own_ms(self) -> float:
        return max(self.ms - sum(child.ms for child in self.children), 0.0)

    @property
    def lag_ms(self) -> float | None:
        """How far the GPU is behind the host when the host leaves this region."""
        return self.stats.lag_ms.mean

    @property
    def lag_before_ms(self) -> float | None:
        """The same when it enters: the GPU catches up by as much as the host takes longer."""
        if self.lag_ms is None or not self.calls:
            return None
        return max(self.lag_ms + (self.host_ms - self.ms) / self.calls, 0.0)

    @property
    def lead_lost_ms(self) -> float:
        """By how much the GPU catches up with the host in the region's own code."""
        return max(self.host_ms - sum(child.host_ms for child in self.children), 0.0) - self.own_ms

    @property
    def empties_queue(self) -> bool:
        """Whether the GPU has no work left at its end, or where a region inside it begins."""
        starts = (child.is_no_lag(child.lag_before_ms) for child in self.children)
        return self.is_no_lag(self.lag_ms) or any(starts)

    def is_no_lag(self, lag_ms: float | None) -> bool:
        return lag_ms is not None and lag_ms <= NO_LAG_MS + STARVED_LAG * (self.times.mean or 0.0)

    def walk(self) -> Iterator["Part"]:
        yield self
        for child in self.children:
            yield from child.walk()

    def stages(self) -> Iterator["Part"]:
        """The regions inside it, with any that wraps a collective and other work taken apart."""
        for child in self.children:
            if not child.may_hold_collective and any(p.may_hold_collective for p in child.walk()):
                yield from child.stages()
            else:
                yield child


@dataclass
class StepProfile:
    step: Part

    @classmethod
    def of(cls, log: StepLog) -> "StepProfile | None":
        """Where a program has several loops, it is of the one that took the longest."""
        loops = [s for s, stats in log.regions.items() if s.kind == "step" and stats.host_ms.weight]
        if not loops:
            return None
        loop = max(loops, key=lambda site: log.regions[site].host_ms.total)
        stats = log.regions[loop]
        on_gpu = stats.gpu_ms.weight > _ON_GPU_SHARE * stats.host_ms.weight
        in_order = merged([*log.warm_up, log.steady]).regions  # as they first ended
        sites = [site for site in in_order if site.step == loop.path and site in log.regions]
        parts = {site.path: Part(site, log.regions[site], stats.calls, on_gpu) for site in sites}
        for part in parts.values():
            if part.site.parent in parts and part.site.kind != "step":
                parts[part.site.parent].children.append(part)
        profile = cls(parts[loop.path])
        inner_ms = sum(child.host_ms for child in profile.step.children)
        if profile.is_sampled and inner_ms > profile.step.host_ms:
            for part in profile.parts[1:]:
                part.scale = profile.step.host_ms / inner_ms
        return profile

    @property
    def steps(self) -> int:
        return self.step.steps

    @functools.cached_property
    def is_sampled(self) -> bool:
        """Whether a budget left some steps with their own host time alone."""
        is_whole = not self.step.stats.host_ms.is_sampled  # the first release sampled that too
        return is_whole and any(part.times.is_sampled for part in self.parts)

    @property
    def step_ms(self) -> float:
        """Under a budget the host's is exact, unless it ends much of the run ahead of the GPU."""
        lead_ms = max(self.step.stats.lag_ms.maximum, 0.0) / self.steps
        if self.is_sampled and lead_ms < _LEAD_SHARE * self.step.host_ms:
            return self.step.host_ms
        return max(self.step.ms, self.step.host_ms)

    @functools.cached_property
    def parts(self) -> list[Part]:
        return list(self.step.walk())

    @functools.cached_property
    def data(self) -> list[Part]:
        """The waits for input, without any that lies inside another."""
        waits = [part for part in self.parts[1:] if part.site.role == "data"]
        inner = {inside for wait in waits for inside in list(wait.walk())[1:]}
        return [wait for wait in waits if wait not in inner]

    @functools.cached_property
    def work(self) -> list[Part]:
        """All that is not such a wait, nor inside one."""
        waiting = {part for wait in self.data for part in wait.walk()}
        return [part for part in self.parts if part not in waiting]

    @property
    def exposed_wait_ms(self) -> float:
        """The time that the GPU, or without one the host, stood waiting for input."""
        return sum(min(wait.ms, wait.host_ms) for wait in self.data)

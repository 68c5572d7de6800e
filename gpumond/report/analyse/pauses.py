"""The time that training loses to unusually long steps, and to garbage collection."""

from dataclasses import dataclass

from gpumond.model.region_stats import Measure
from gpumond.report.analyse.ranks import Rank
from gpumond.report.analyse.steps.log import LONG_PAUSE_MS
from gpumond.report.analyse.steps.profile import Part, StepProfile

_FEW_PAUSES, _FEW_PAUSES_MS = 3, 500.0  # fewer than so many must be that long, or they are chance
_FENCE_IQRS = 3.0  # Tukey's, so that batches of varying length are no stalls
_LONGER_BY = 0.5
_RARE_SHARE = 0.05  # workers hand their batches over in bursts, more often than this
_USUAL_CALLS = 0.5  # per step: a region with more is a part of the usual step


@dataclass(frozen=True)
class LongSteps:
    """The `count` steps, of `steps` in all, that took far longer than the others."""

    steps: int
    count: int
    each_ms: float  # beyond a usual step
    usual_ms: float
    is_sampled: bool  # the regions may not have been timed in them

    @classmethod
    def of(cls, profile: StepProfile) -> "LongSteps":
        times = profile.step.times
        low, usual, high = (ms or 0.0 for ms in times.percentiles(25, 50, 75))
        fence_ms = max(
            high + _FENCE_IQRS * (high - low), usual + max(_LONGER_BY * usual, LONG_PAUSE_MS)
        )
        every_step = profile.step.stats.host_ms if profile.is_sampled else times
        count, total_ms = every_step.beyond(fence_ms)
        lost_ms = total_ms - count * usual
        if every_step is not times:  # a host that has run ahead waits long, and loses nothing
            lost_ms = min(lost_ms, max(profile.step_ms - usual, 0.0) * profile.steps)
        return cls(profile.steps, count, lost_ms / max(count, 1), usual, profile.is_sampled)

    @property
    def ms(self) -> float:
        """Per step."""
        return self.count * self.each_ms / self.steps

    @property
    def are_rare(self) -> bool:
        return self.count <= _RARE_SHARE * self.steps

    @property
    def may_be_chance(self) -> bool:
        return self.count < _FEW_PAUSES and self.each_ms < _FEW_PAUSES_MS

    def ms_in(self, part: Part) -> float:
        """How much of them, per step, is in a region's long calls.

        Under a budget, a region that runs as often as they come holds them, unless it was short.
        """
        if self.is_sampled and abs(part.stats.calls - self.count) <= self.count / 4:
            return self.ms if (part.times.mean or self.each_ms) > self.each_ms / 2 else 0.0
        usual_ms = median_ms(part.times) if part.calls > _USUAL_CALLS else 0.0
        count, total_ms = part.times.beyond(usual_ms + self.each_ms / 4)
        if not self.count or count > 4 * self.count:  # then those calls are its ordinary ones
            return 0.0
        return min((total_ms - count * usual_ms) / self.steps, self.ms)


def median_ms(times: Measure) -> float:
    return times.percentile(50) or 0.0


def exposed_gc_ms(rank: Rank) -> float:
    """Per step. The GPU hides as much of a collection as it was behind the host."""
    steady, profile = rank.steps.steady, rank.profile
    if profile is None or not steady.long_gc_ms:
        return 0.0
    hidden = min(max(part.lag_ms or 0.0 for part in profile.parts) / steady.longest_gc_ms, 1.0)
    is_chance = steady.long_gc_ms < min(_FEW_PAUSES * steady.longest_gc_ms / 2, _FEW_PAUSES_MS)
    return 0.0 if is_chance else steady.long_gc_ms * (1 - hidden) / profile.steps

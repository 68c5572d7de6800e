"""Pauses within training: steps that take far longer than the rest, and garbage collection."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from gpumond.model import units
from gpumond.model.region_stats import Measure
from gpumond.model.text import counted
from gpumond.report.findings.finding import Cost, Finding, own_code_of
from gpumond.report.load.case import Case
from gpumond.report.load.ranks import Rank
from gpumond.report.load.step_profile import Part, StepProfile
from gpumond.report.load.windows import LONG_PAUSE_MS

STALL_SHARE = 0.05

_FENCE_IQRS = 3.0  # Tukey's, so that batches of varying length are no stalls
_LONGER_BY = 0.5
_FEW_PAUSES, _FEW_PAUSES_MS = 3, 500.0  # fewer than so many have to be that long: hosts hiccup
_RARE_SHARE = 0.05  # workers hand their batches over in bursts, more often than this
_MOST = 0.5
_SOME_LAG_MS = 1.0
_TRAINING_WORK = re.compile("optim|update|reduce", re.IGNORECASE)


@dataclass(frozen=True)
class Pauses:
    """The steps that lie far beyond the others."""

    steps: int
    count: int
    each_ms: float  # beyond a usual step
    usual_ms: float

    @classmethod
    def of(cls, profile: StepProfile) -> "Pauses":
        times = profile.step.times
        low, usual, high = (times.percentile(percent) or 0.0 for percent in (25, 50, 75))
        fence_ms = max(
            high + _FENCE_IQRS * (high - low), usual + max(_LONGER_BY * usual, LONG_PAUSE_MS)
        )
        count, total_ms = times.beyond(fence_ms)
        return cls(profile.steps, count, total_ms / count - usual if count else 0.0, usual)

    @property
    def ms(self) -> float:
        """Per step."""
        return self.count * self.each_ms / self.steps

    @property
    def are_rare(self) -> bool:
        return self.count <= _RARE_SHARE * self.steps

    def ms_in(self, part: Part) -> float:
        """How much of them, per step, is in a region's long calls."""
        usual_ms = _usual_ms(part.times) if part.calls > _MOST else 0.0
        count, total_ms = part.times.beyond(usual_ms + self.each_ms / 4)
        if not self.count or count > 4 * self.count:  # then those calls are its ordinary ones
            return 0.0
        return min((total_ms - count * usual_ms) / self.steps, self.ms)


def _usual_ms(times: Measure) -> float:
    return times.percentile(50) or 0.0


def stall(case: Case) -> Finding | None:
    """All ranks stand still together, so the lead's steps show the pauses of any."""
    lead = case.lead
    if lead is None or (profile := lead.profile) is None or lead.steps.includes_warm_up:
        return None
    pauses = Pauses.of(profile)
    collector = max(case.ranks, key=exposed_gc_ms)
    gc_ms = exposed_gc_ms(collector)
    if gc_ms >= max(STALL_SHARE * profile.step_ms, _MOST * pauses.ms):
        return _collections(collector, Cost.of_step(gc_ms, profile.step_ms))
    is_chance = pauses.count < _FEW_PAUSES and pauses.each_ms < _FEW_PAUSES_MS
    if pauses.ms < STALL_SHARE * profile.step_ms or is_chance:
        return None
    rank, part = _place_of(pauses, [lead, *case.ranks], profile.step_ms)
    is_accumulation = part.calls < _MOST and _TRAINING_WORK.search(part.path)
    if is_accumulation or (part.site.kind == "data" and not pauses.are_rare):
        return None
    return None if _gpu_worked_on(case, rank, pauses) else _long_steps(pauses, profile, rank, part)


def _gpu_worked_on(case: Case, rank: Rank, pauses: Pauses) -> bool:
    """Long steps that keep the GPU busy have more to do, and are no pauses."""
    profile = rank.profile
    if profile is None or not profile.step.on_gpu:
        return False
    if (busy := case.busy_share(rank)) is not None:
        return (1 - busy) * profile.step_ms < _MOST * pauses.ms
    rarely = 100 * _MOST * pauses.count / pauses.steps
    lags = [(p.stats.lag_ms.percentile(rarely), _usual_ms(p.stats.lag_ms)) for p in profile.parts]
    return all((low or 0.0) > max(_MOST * usual, _SOME_LAG_MS) for low, usual in lags)


def _place_of(pauses: Pauses, ranks: Sequence[Rank], step_ms: float) -> tuple[Rank, Part]:
    """The innermost region that holds most of the pauses, and waits for no other rank."""
    places = [
        (rank, _innermost(pauses, rank.profile.step))
        for rank in ranks
        if rank.profile and rank.profile.step_ms <= (1 + STALL_SHARE) * step_ms  # see Case.lead
    ]
    return min(places, key=lambda p: (p[1].may_hold_collective, p[1].site.kind == "step"))


def _innermost(pauses: Pauses, part: Part) -> Part:
    inner = max(part.children, key=pauses.ms_in, default=None)
    holds_most = inner is not None and pauses.ms_in(inner) >= _MOST * pauses.ms
    return _innermost(pauses, inner) if inner and holds_most else part


def _long_steps(pauses: Pauses, profile: StepProfile, rank: Rank, part: Part) -> Finding:
    every = pauses.steps / pauses.count
    how_often = f", about one in {every:,.0f}," if pauses.count > 1 else ""
    evidence = [
        f"{pauses.count:,} of {counted(pauses.steps, 'step')}{how_often} took "
        f"{units.millis(pauses.each_ms)} more than the usual {units.millis(pauses.usual_ms)}."
    ]
    if slowest := rank.steps.slowest:
        evidence.append(
            f"The longest on the host was step {slowest.slowest:,}, "
            f"with {units.millis(slowest.slowest_ms)}."
        )
    advice = (
        "Find what runs in those steps, such as saving, logging or recompiling, and do it less "
        "often or in the background. If it is meant, put it in a timer.phase()."
    )
    if part.site.kind == "data":
        advice = (
            "If that is where an epoch or a shard begins, use persistent_workers=True, and a "
            "larger prefetch_factor."
        )
    return Finding(
        "stall",
        f"Training pauses in {own_code_of(part)}",
        evidence,
        Cost.of_step(pauses.ms, profile.step_ms),
        advice,
        region=part.path,
        rank=rank.number,
        figures={"pauses": pauses.count, "pause_ms": pauses.each_ms, "every_steps": every},
    )


def exposed_gc_ms(rank: Rank) -> float:
    """Per step. The GPU works on through as much of a pause as the host was ahead."""
    log, profile = rank.steps, rank.profile
    if profile is None or not log.long_gc_ms:
        return 0.0
    hidden = min(max(part.lag_ms or 0.0 for part in profile.parts) / log.longest_gc_ms, 1.0)
    is_chance = log.long_gc_ms < min(_FEW_PAUSES * log.longest_gc_ms * _MOST, _FEW_PAUSES_MS)
    return 0.0 if is_chance else log.long_gc_ms * (1 - hidden) / profile.steps


def _collections(rank: Rank, cost: Cost) -> Finding:
    log = rank.steps
    return Finding(
        "stall",
        "Training pauses for Python's garbage collector",
        [
            f"Long collections took {units.millis(log.long_gc_ms)} in all, and up to "
            f"{units.millis(log.longest_gc_ms)} at a time."
        ],
        cost,
        "Call gc.freeze() once the data and the model are loaded, and take any gc.collect() out "
        "of the step. Hold large tables in arrays rather than in lists of objects.",
        rank=rank.number,
        figures={"pause_ms": log.longest_gc_ms},
    )

"""A rank that keeps the others waiting.

A collective makes every rank's step equally long. What differs is the time to reach it.
"""

import itertools
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gpumond.model import units
from gpumond.model.region_stats import mean_of_longest
from gpumond.report.findings import hardware, pace
from gpumond.report.findings.finding import Cost, Finding, quoted
from gpumond.report.load.case import Case
from gpumond.report.load.ranks import Rank
from gpumond.report.load.step_profile import Part, StepProfile

STRAGGLER_SHARE = 0.10

_REST = ""
_UNHINDERED = 2  # the percentile of a collective's time in which it waited for nobody
_UNEVEN_FROM = 1.5


@dataclass(frozen=True)
class Delay:
    rank: Rank
    ms: float  # that the others wait for it, per step
    path: str  # where it loses the most
    own_ms: float
    usual_ms: float


def delays(case: Case) -> list[Delay]:
    """Those that count, the longest first."""
    profiles = {rank: rank.profile for rank in case.ranks if rank.profile}
    if len(profiles) < 2 or case.lead not in profiles:
        return []
    lead = profiles[case.lead]
    order = _order_of_arrival(lead)
    times = {rank: _times_in(profile, order) for rank, profile in profiles.items()}
    usual = [statistics.median_low(column) for column in zip(*times.values(), strict=True)]
    usual_step_ms = statistics.median_low(profile.step_ms for profile in profiles.values())
    found = []
    for rank, own in times.items():
        excess = [mine - theirs for mine, theirs in zip(own, usual, strict=True)]
        arrivals = list(itertools.accumulate(excess))
        late_ms = max(arrivals)
        # By however much its step is simply longer, nobody waits for it.
        waited_ms = late_ms - max(profiles[rank].step_ms - usual_step_ms, 0.0)
        if waited_ms > 0 and profiles[rank].step.on_gpu and _slowing_causes(case, rank):
            # A slow card is slow in backward too, where that cannot be told from waiting.
            waited_ms = min(waited_ms / sum(own), 1.0) * profiles[rank].step_ms
        if waited_ms >= STRAGGLER_SHARE * lead.step_ms:
            where = excess.index(max(excess[: arrivals.index(late_ms) + 1]))
            found.append(Delay(rank, waited_ms, order[where], own[where], usual[where]))
    return sorted(found, key=lambda delay: -delay.ms)


def _slowing_causes(case: Case, rank: Rank) -> list[Finding]:
    gpus = case.gpus_of(rank)
    return [found for gpu in gpus for rule in hardware.SLOWING_RULES if (found := rule(case, gpu))]


def _stages(part: Part) -> Iterator[Part]:
    """The regions of a step, with any that wraps a collective and other work taken apart."""
    for child in part.children:
        inside = any(inner.may_hold_collective for inner in child.walk())
        yield from _stages(child) if inside and not child.may_hold_collective else [child]


def _order_of_arrival(profile: StepProfile) -> list[str]:
    """What a rank goes through from one meeting with the others to the next."""
    stages = list(_stages(profile.step))
    meetings = [index for index, stage in enumerate(stages) if stage.may_hold_collective]
    if meetings:
        stages = stages[meetings[-1] + 1 :] + stages[: meetings[-1]]
    return [*(stage.path for stage in stages if not stage.may_hold_collective), _REST]


def _times_in(profile: StepProfile, order: Sequence[str]) -> list[float]:
    times = {stage.path: stage.ms for stage in _stages(profile.step)}
    times[_REST] = profile.step.ms - sum(times.values())
    return [times.get(path, 0.0) for path in order]


def straggler(case: Case, found: Sequence[Delay]) -> Finding | None:
    if not found or not case.lead or not case.lead.profile:
        return None
    worst, *others = found
    rank, place = worst.rank, quoted(worst.path) if worst.path else "the untimed part of the step"
    gpus = case.gpus_of(rank)
    evidence = [
        f"It takes {units.millis(worst.own_ms)} a step in {place}, where the other ranks take "
        f"{units.millis(worst.usual_ms)}. They wait for it at the next collective.",
        f"It runs on {rank.process.host}{''.join(f', {name}' for name in rank.gpus)}.",
    ]
    if others:
        evidence.append(f"Also late: rank {units.listed([delay.rank.number for delay in others])}.")
    causes = _slowing_causes(case, rank)
    evidence += [f"{cause.title}. {cause.evidence[0]}" for cause in causes]
    advice = "Compare its share of the data, its CPU cores and its disk with the other ranks'."
    return Finding(
        "straggler",
        f"Rank {rank.number} holds the others up, in {place}",
        evidence,
        Cost.of_step(worst.ms, case.lead.profile.step_ms),
        causes[0].advice if causes else advice,
        region=worst.path or case.lead.profile.step.path,
        rank=rank.number,
        gpu=gpus[0].name if gpus else None,
        explains=("throttled", "shared_gpu"),
    )


def uneven_loaders(case: Case) -> Finding | None:
    """Each step waits for whichever rank's batch is last, though no rank is late on the whole."""
    profiles = [rank.profile for rank in case.ranks if rank.profile]
    lead = case.lead.profile if case.lead else None
    waits = [p.data[0].times for p in profiles if len(p.data) == 1 and round(p.data[0].calls) == 1]
    if lead is None or len(waits) < 2:
        return None
    meetings = [stage for stage in _stages(lead.step) if stage.may_hold_collective]
    waited_ms = sum(s.ms - (s.times.percentile(_UNHINDERED) or 0.0) * s.calls for s in meetings)
    cost_ms = min(mean_of_longest(waits), lead.exposed_wait_ms + waited_ms)
    own_ms = max(profile.exposed_wait_ms for profile in profiles)
    if cost_ms < max(pace.INPUT_SHARE * lead.step_ms, _UNEVEN_FROM * own_ms):
        return None
    return Finding(
        "input_bound",
        "The ranks wait for one another's data",
        [
            f"No rank waits for its own batches for more than {units.millis(own_ms)} a step. But "
            f"the waits vary, and each step waits for the longest of {len(waits)}."
        ],
        Cost.of_step(cost_ms, lead.step_ms),
        f"Raise prefetch_factor, to ride out slow batches. {pace.LOADER_ADVICE}",
        region=lead.data[0].path if lead.data else None,
    )

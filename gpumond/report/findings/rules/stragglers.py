"""A rank that keeps the others waiting.

A collective makes every rank's step equally long. What differs is the time to reach it.
"""

import itertools
import statistics
from collections.abc import Iterator, Sequence

from gpumond.model.locations import Location
from gpumond.model.printing import units
from gpumond.report.analyse.account import Account
from gpumond.report.analyse.contention import is_contended
from gpumond.report.analyse.ranks import Rank
from gpumond.report.analyse.steps.profile import StepProfile
from gpumond.report.findings.finding import Cost, Finding, quoted

STRAGGLER_SHARE = 0.10

_ENOUGH_STEPS_SHARE = 0.5
_REST = ""  # in place of a PATH: the untimed part of the step


def straggler(account: Account) -> Iterator[Finding]:
    most = max((profile.steps for profile in account.profiles.values()), default=0)
    profiles = {  # a rank that was killed early may have logged little more than its warm-up
        rank: profile
        for rank, profile in account.profiles.items()
        if profile.steps >= _ENOUGH_STEPS_SHARE * most
    }
    if len(profiles) < 2 or account.lead not in profiles:
        return
    lead = profiles[account.lead]
    order = _order_of_arrival(lead)
    times = {rank: _times_in(profile, order) for rank, profile in profiles.items()}
    usual = [statistics.median_low(column) for column in zip(*times.values(), strict=True)]
    usual_step_ms = statistics.median_low(profile.step_ms for profile in profiles.values())
    for rank, own in times.items():
        excess = [mine - theirs for mine, theirs in zip(own, usual, strict=True)]
        arrivals = list(itertools.accumulate(excess))
        late_ms, gpus = max(arrivals), account.gpus_of(rank)
        # Nobody waits for the time by which its whole step is longer.
        waited_ms = late_ms - max(profiles[rank].step_ms - usual_step_ms, 0.0)
        is_slow_card = profiles[rank].step.on_gpu and any(is_contended(account, g) for g in gpus)
        if waited_ms > 0 and is_slow_card:
            # A slow card is slow in backward too, where that cannot be told from waiting.
            waited_ms = min(waited_ms / sum(own), 1.0) * profiles[rank].step_ms
        if waited_ms < STRAGGLER_SHARE * lead.step_ms:
            continue
        worst = excess.index(max(excess[: arrivals.index(late_ms) + 1]))
        place = quoted(order[worst]) if order[worst] else "the untimed part of the step"
        yield Finding(
            "straggler",
            f"Rank {rank.number} holds the others up, in {place}",
            [
                f"It takes {units.millis(own[worst])} a step in {place}, where the other ranks "
                f"take {units.millis(usual[worst])}. They wait for it at the next collective.",
                f"It runs on {', '.join([rank.process.host, *rank.gpus])}.",
            ],
            Cost.of_step(waited_ms, lead.step_ms),
            "Compare its share of the data, its CPU cores and its disk with the other ranks'.",
            region=order[worst] or lead.step.path,
            rank=rank.number,
            gpu=gpus[0].name if gpus else None,
            location=_late_line(rank, list(profiles), waited_ms),
        )


def _late_line(late: Rank, ranks: Sequence[Rank], waited_ms: float) -> Location | None:
    """The one that holds it up for so much longer than the other ranks."""
    own = late.steps.steady
    excess = {
        line: own.ms_at(line) - statistics.median_low(r.steps.steady.ms_at(line) for r in ranks)
        for line in own.lines
    }
    line = max(excess, key=excess.__getitem__, default=None)
    return line if line and excess[line] >= waited_ms / 2 else None


def _order_of_arrival(profile: StepProfile) -> list[str]:
    """What a rank goes through from one collective to the next."""
    stages = list(profile.step.stages())
    collectives = [index for index, stage in enumerate(stages) if stage.may_hold_collective]
    if collectives:
        stages = stages[collectives[-1] + 1 :] + stages[: collectives[-1]]
    return [*(stage.path for stage in stages if not stage.may_hold_collective), _REST]


def _times_in(profile: StepProfile, order: Sequence[str]) -> list[float]:
    times = {stage.path: stage.ms for stage in profile.step.stages()}
    times[_REST] = max(profile.step.ms - sum(times.values()), 0.0)
    return [times.get(path, 0.0) for path in order]

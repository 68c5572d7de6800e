"""Waiting for input."""

import dataclasses
from collections.abc import Iterator

from gpumond.model.printing import units
from gpumond.model.region_stats import mean_of_longest
from gpumond.report.analyse.account import Account
from gpumond.report.analyse.cpu_use import lost_to_workers_ms
from gpumond.report.analyse.pauses import LongSteps
from gpumond.report.analyse.ranks import Rank
from gpumond.report.analyse.steps.profile import StepProfile
from gpumond.report.findings.finding import Cost, Finding, per_rank
from gpumond.report.findings.rules.loader_advice import with_loader_advice

INPUT_SHARE = 0.10

_LEAST_MS = 50.0  # in all
_UNHINDERED = 2  # the percentile of a collective's time in which it waited for nobody
_UNEVEN_FROM = 1.5


@per_rank
def input_bound(account: Account, rank: Rank, profile: StepProfile) -> Finding | None:
    exposed_ms, wait_ms = rank.data_wait_ms
    pauses = LongSteps.of(profile)
    # Rare waits are a stall, or chance. But workers that have restarted will do so again.
    will_recur = pauses.may_be_chance and rank.probes.workers_restart
    rare_ms = sum(map(pauses.ms_in, profile.data)) if pauses.are_rare and not will_recur else 0.0
    crowded_ms = lost_to_workers_ms(account, rank, profile)
    lost_ms = exposed_ms + crowded_ms
    if lost_ms - rare_ms < max(INPUT_SHARE * profile.step_ms, _LEAST_MS / profile.steps):
        return None
    title = f"The {'GPU' if profile.step.on_gpu else 'loop'} waits for data"
    if crowded_ms > exposed_ms:
        title = "The DataLoader's workers take the loop's CPU"
    evidence = [f"The loop waits {units.millis(wait_ms)} a step for its batches."]
    if profile.step.on_gpu:
        evidence.append(f"The GPU has run out of work for {units.millis(exposed_ms)} of that.")
    if crowded_ms:
        evidence.append(
            f"The loop loses {units.millis(crowded_ms)} in waiting for a core that workers hold."
        )
    finding = Finding(
        "input_bound",
        title,
        evidence,
        Cost.of_step(lost_ms, profile.step_ms),
        advice="",
        region=max(profile.data, key=lambda wait: wait.ms).path if profile.data else None,
    )
    return with_loader_advice(finding, account, rank, rank.lines.data.stacks if rank.lines else {})


def uneven_loaders(account: Account) -> Iterator[Finding]:
    """Each step waits for whichever rank's batch is last, though no rank is late on the whole."""
    profiles, rank = account.profiles.values(), account.lead
    longest = [max(p.data, key=lambda wait: wait.ms) for p in profiles if p.data]
    waits = [wait.times for wait in longest if round(wait.calls) == 1]
    if rank is None or (lead := rank.profile) is None or len(waits) < 2:
        return
    collectives = [stage for stage in lead.step.stages() if stage.may_hold_collective]
    waited_ms = sum(s.ms - (s.times.percentile(_UNHINDERED) or 0.0) * s.calls for s in collectives)
    cost_ms = min(mean_of_longest(waits), lead.exposed_wait_ms + waited_ms)
    own_ms = max(profile.exposed_wait_ms for profile in profiles)
    if cost_ms < max(INPUT_SHARE * lead.step_ms, _UNEVEN_FROM * own_ms):
        return
    finding = Finding(
        "input_bound",
        "The ranks wait for one another's data",
        [
            f"No rank waits for its own batches for more than {units.millis(own_ms)} a step. But "
            f"the waits vary, and each step waits for the longest of {len(waits)}."
        ],
        Cost.of_step(cost_ms, lead.step_ms),
        advice="",
        region=lead.data[0].path if lead.data else None,
    )
    finding = with_loader_advice(
        finding, account, rank, rank.lines.data.stacks if rank.lines else {}
    )
    loader = rank.probes.loader
    if loader is None or loader.prefetch_factor:
        now = f" from {loader.prefetch_factor}" if loader else ""
        advice = f"Raise prefetch_factor{now}, to ride out slow batches. {finding.advice}"
        finding = dataclasses.replace(finding, advice=advice)
    yield finding

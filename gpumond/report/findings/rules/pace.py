"""Who waits for whom within a step, going by lag, for a run that has too few stack samples.

The host queues work and runs ahead. Lag is how far: a wait on the host is free for as long as the
GPU still has that much to do, and shows as time on the stream once it has not.
"""

import itertools

from gpumond.model.printing import units
from gpumond.report.analyse.account import Account
from gpumond.report.analyse.pauses import LongSteps, exposed_gc_ms
from gpumond.report.analyse.ranks import Rank
from gpumond.report.analyse.steps.profile import NO_LAG_MS, STARVED_LAG, Part, StepProfile
from gpumond.report.findings.finding import Cost, Finding, own_code_of, per_rank, quoted

SYNC_SHARE = 0.05
LAUNCH_SHARE = 0.15

_NO_LAG_SHARE = 0.1
_STARVED_SHARE = 0.5


@per_rank
def host_sync(account: Account, rank: Rank, profile: StepProfile) -> Finding | None:
    """The host's lead, lost in some region, would have hidden as much of the wait for data."""
    stops = [part for part in profile.work if _drains_the_queue(part)]
    lost_ms = sum(part.lead_lost_ms for part in stops)
    cost_ms = min(lost_ms, profile.exposed_wait_ms)
    if rank.lines or not profile.step.on_gpu or cost_ms < SYNC_SHARE * profile.step_ms:
        return None
    stop = max(stops, key=lambda part: part.lead_lost_ms)
    place = own_code_of(stop) + _position_in(stop)
    return Finding(
        "host_sync",
        f"The host waits for the GPU in {place}",
        [
            f"There the host loses a lead of {units.millis(stop.lead_lost_ms)} a step, and the "
            "GPU's queue runs empty.",
            f"So the GPU then stands through {units.millis(profile.exposed_wait_ms)} of waiting "
            "for data, which that lead would hide.",
        ],
        Cost.of_step(cost_ms, profile.step_ms),
        "Look there for .item(), .cpu(), .tolist(), print(tensor), `if tensor:` or synchronize(). "
        "Sum on the GPU, and read the sum every so many steps.",
        region=stop.path,
        cause="sync",
        figures={"data_wait_ms": cost_ms},
    )


def _drains_the_queue(part: Part) -> bool:
    """A host that merely finds the queue full also loses time, but never all of its lead."""
    lost_ms = part.lead_lost_ms
    lags_ms = [part.lag_ms, *(child.lag_before_ms for child in part.children)]
    limit_ms = NO_LAG_MS + _NO_LAG_SHARE * lost_ms / max(part.calls, 1e-9)
    return lost_ms > NO_LAG_MS and any(lag is not None and lag <= limit_ms for lag in lags_ms)


def _position_in(part: Part) -> str:
    """Between which of its regions the lag falls the most."""
    if not part.children:
        return ""
    places = [f", before {quoted(part.children[0].path)}"]
    places += [f", after {quoted(child.path)}" for child in part.children]
    edges = [(child.lag_before_ms, child.lag_ms) for child in part.children]
    lags_ms = [lag or 0.0 for lag in (part.lag_before_ms, *itertools.chain(*edges), part.lag_ms)]
    falls_ms = [before - after for before, after in zip(lags_ms[::2], lags_ms[1::2], strict=True)]
    return places[falls_ms.index(max(falls_ms))]


@per_rank
def launch_bound(account: Account, rank: Rank, profile: StepProfile) -> Finding | None:
    """The GPU has caught up with the host. Only its utilization tells how long it then idles."""
    emptied = [part for part in profile.work if part.empties_queue]
    if rank.lines or not profile.step.on_gpu or not emptied:
        return None
    pauses = LongSteps.of(profile)
    paused_ms = max(pauses.ms - sum(map(pauses.ms_in, profile.data)), exposed_gc_ms(rank))
    working_ms = profile.step_ms - profile.exposed_wait_ms - paused_ms
    starved = [part for part in emptied if _is_starved(part)]
    starved_ms = sum(part.own_ms for part in starved) - paused_ms
    worst = max(emptied, key=lambda part: part.own_ms)
    evidence = [f"The GPU's queue runs empty, for the longest in {own_code_of(worst)}."]
    if is_throughout := starved_ms >= _STARVED_SHARE * working_ms:
        evidence.append(f"For {units.millis(starved_ms)} a step it is never behind the host.")
    if (busy := account.busy_share(rank)) is not None:
        emptied_ms = sum(part.own_ms for part in emptied)
        idle_ms = min(working_ms - profile.step_ms * busy, emptied_ms)
        cost, weight = Cost.of_step(idle_ms, profile.step_ms), idle_ms / profile.step_ms
        evidence.append(f"Kernels run {busy:.0%} of the time.")
    else:
        cost = Cost(f"up to {Cost.of_step(starved_ms, profile.step_ms).text}")
        is_conclusive = is_throughout and sum(not part.children for part in starved) > 1
        weight = starved_ms / profile.step_ms / 2 if is_conclusive else 0.0
        evidence.append(
            "Synchronizing in every region would look the same. Under `gpumond run`, the GPU's "
            "utilization tells which it is."
        )
    if weight < LAUNCH_SHARE:
        return None
    title = "The GPU waits for the host to launch its kernels"
    advice = (
        'Use a larger batch, torch.compile(mode="reduce-overhead") or CUDA graphs, and an '
        "optimizer with fused=True."
    )
    if not is_throughout:
        title = f"The GPU waits for work on the host, in {own_code_of(worst)}"
        advice = (
            "Move that work into the DataLoader or out of the step. If it follows an .item() or "
            "another sync, do it before that, while the GPU is busy."
        )
    return Finding("launch_bound", title, evidence, cost, advice, region=worst.path, weight=weight)


def _is_starved(part: Part) -> bool:
    """Of a region that ends with an empty queue: whether it began with one too."""
    return part.lead_lost_ms <= NO_LAG_MS * part.calls + STARVED_LAG * part.own_ms

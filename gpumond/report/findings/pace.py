"""Who waits for whom within a step: the GPU for input, the host for the GPU, the GPU for launches.

The host queues work and runs ahead. Lag is how far: a wait on the host is free for as long as the
GPU still has that much to do, and shows as time on the stream once it has not.
"""

import itertools
from collections.abc import Iterator

from gpumond.model import units
from gpumond.report.findings.finding import Cost, Finding, own_code_of, quoted
from gpumond.report.findings.stalls import Pauses, exposed_gc_ms
from gpumond.report.load.case import Case
from gpumond.report.load.ranks import Rank
from gpumond.report.load.step_profile import Part, StepProfile

INPUT_SHARE = 0.10
SYNC_SHARE = 0.05
LAUNCH_SHARE = 0.15
LOADER_ADVICE = (
    "Give the DataLoader more workers, with pin_memory=True and persistent_workers=True. "
    "Decode and resize ahead of time, and keep the data on a local disk."
)

_NO_LAG_MS = 0.1  # an idle GPU reaches an event within some hundredths of a millisecond
_NO_LAG_SHARE = 0.1
_STARVED_LAG = 0.15  # of a region's time
_STARVED_SHARE = 0.5
_BUSY_CPU_PERCENT, _SLOW_DISK_PERCENT = 85.0, 10.0


def input_bound(case: Case, rank: Rank, profile: StepProfile) -> Finding | None:
    exposed_ms = profile.exposed_wait_ms
    pauses = Pauses.of(profile)
    rare_ms = sum(map(pauses.ms_in, profile.data)) if pauses.are_rare else 0.0  # that is a stall
    if exposed_ms - rare_ms < INPUT_SHARE * profile.step_ms:
        return None
    wait_ms = sum(wait.host_ms for wait in profile.data)
    evidence = [f"The loop waits {units.millis(wait_ms)} a step for its batches."]
    if profile.step.on_gpu:
        evidence.append(f"The GPU has run out of work for {units.millis(exposed_ms)} of that.")
    sync = host_sync(case, rank, profile)
    return Finding(
        "input_bound",
        f"The {'GPU' if profile.step.on_gpu else 'loop'} waits for data",
        [*evidence, *_host_evidence(case, rank)],
        Cost.of_step(exposed_ms, profile.step_ms),
        LOADER_ADVICE,
        region=max(profile.data, key=lambda wait: wait.ms).path,
        weight=exposed_ms / profile.step_ms - ((sync and sync.cost.share) or 0.0),
    )


def _host_evidence(case: Case, rank: Rank) -> Iterator[str]:
    host, cpus = case.host_of(rank), rank.process.launch.cpus
    if host is None or (cpu := host.focus.mean("cpu/percent")) is None:
        return
    verdict = "so more workers will not help" if cpu >= _BUSY_CPU_PERCENT else "with room to spare"
    yield f"The host's CPUs are {cpu:.0f}% busy, {verdict}; this process may use {cpus}."
    if (iowait := host.focus.mean("cpu/iowait_percent") or 0.0) >= _SLOW_DISK_PERCENT:
        yield f"They wait for a disk {iowait:.0f}% of the time."


def host_sync(case: Case, rank: Rank, profile: StepProfile) -> Finding | None:
    """The lead that the host gives up in a region would have hidden as much of the wait."""
    stops = [part for part in profile.work if _drains_the_queue(part)]
    lost_ms = sum(map(_lead_lost_ms, stops))
    cost_ms = min(lost_ms, profile.exposed_wait_ms)
    if not profile.step.on_gpu or cost_ms < SYNC_SHARE * profile.step_ms:
        return None
    stop = max(stops, key=_lead_lost_ms)
    place = own_code_of(stop) + _position_in(stop)
    return Finding(
        "host_sync",
        f"The host waits for the GPU in {place}",
        [
            f"There the host loses a lead of {units.millis(_lead_lost_ms(stop))} a step, and the "
            "GPU's queue runs empty.",
            f"So the GPU then stands through {units.millis(profile.exposed_wait_ms)} of waiting "
            "for data, which that lead would hide.",
        ],
        Cost.of_step(cost_ms, profile.step_ms),
        "Look there for .item(), .cpu(), .tolist(), print(tensor), `if tensor:` or synchronize(). "
        "Sum on the GPU, and read the sum every so many steps.",
        region=stop.path,
    )


def _lead_lost_ms(part: Part) -> float:
    return part.own_host_ms - part.own_ms


def _drains_the_queue(part: Part) -> bool:
    """A host that merely finds the queue full also loses time, but never all of its lead."""
    lost_ms = _lead_lost_ms(part)
    lags_ms = [part.lag_ms, *(child.lag_before_ms for child in part.children)]
    limit_ms = _NO_LAG_MS + _NO_LAG_SHARE * lost_ms / max(part.calls, 1e-9)
    return lost_ms > _NO_LAG_MS and any(lag is not None and lag <= limit_ms for lag in lags_ms)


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


def launch_bound(case: Case, rank: Rank, profile: StepProfile) -> Finding | None:
    """The GPU has caught up with the host. Only its utilization tells how long it then idles."""
    dry = [part for part in profile.work if _ends_dry(part)]
    if not profile.step.on_gpu or not dry:
        return None
    pauses = Pauses.of(profile)
    paused_ms = max(pauses.ms - sum(map(pauses.ms_in, profile.data)), exposed_gc_ms(rank))
    working_ms = profile.step_ms - profile.exposed_wait_ms - paused_ms
    starved = [part for part in dry if _is_starved(part)]
    starved_ms = sum(part.own_ms for part in starved) - paused_ms
    worst = max(dry, key=lambda part: part.own_ms)
    evidence = [f"The GPU's queue runs empty, for the longest in {own_code_of(worst)}."]
    if is_throughout := starved_ms >= _STARVED_SHARE * working_ms:
        evidence.append(f"For {units.millis(starved_ms)} a step it is never behind the host.")
    if (busy := case.busy_share(rank)) is not None:
        dry_ms = sum(part.own_ms for part in dry)
        idle_ms = min(working_ms - profile.step_ms * busy, dry_ms)
        cost, weight = Cost.of_step(idle_ms, profile.step_ms), idle_ms / profile.step_ms
        evidence.append(f"Kernels run {busy:.0%} of the time.")
    else:
        cost = Cost(f"up to {Cost.of_step(starved_ms, profile.step_ms).text}")
        is_telling = is_throughout and sum(not part.children for part in starved) > 1
        weight = starved_ms / profile.step_ms / 2 if is_telling else 0.0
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


def unjudged_region(case: Case, rank: Rank, profile: StepProfile) -> Part | None:
    """A long region at whose end the queue is empty: only utilization tells if the GPU worked."""
    if not profile.step.on_gpu or case.busy_share(rank) is not None:
        return None
    dry = [p for p in profile.work if _ends_dry(p) and p.own_ms >= LAUNCH_SHARE * profile.step_ms]
    return max(dry, key=lambda part: part.own_ms, default=None)


def _is_nothing(lag_ms: float | None, part: Part) -> bool:
    return lag_ms is not None and lag_ms <= _NO_LAG_MS + _STARVED_LAG * (part.times.mean or 0.0)


def _ends_dry(part: Part) -> bool:
    """A region's own code runs between the regions inside it, and so ends where they begin."""
    starts = (_is_nothing(child.lag_before_ms, child) for child in part.children)
    return _is_nothing(part.lag_ms, part) or any(starts)


def _is_starved(part: Part) -> bool:
    """Of a part that ends dry: whether it began so too."""
    return _lead_lost_ms(part) <= _NO_LAG_MS * part.calls + _STARVED_LAG * part.own_ms

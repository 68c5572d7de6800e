"""Pauses within training: steps that take far longer than the rest, and garbage collection."""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import replace

from gpumond.model.printing import units
from gpumond.model.printing.text import counted
from gpumond.model.probes import LOADING, Stacks
from gpumond.report.analyse.account import Account
from gpumond.report.analyse.pauses import LongSteps, exposed_gc_ms, median_ms
from gpumond.report.analyse.probe_log import busiest_line, ms_of, other_lines
from gpumond.report.analyse.ranks import Rank
from gpumond.report.analyse.steps.profile import Part, StepProfile
from gpumond.report.findings.finding import Cost, Finding, own_code_of
from gpumond.report.findings.rules.loader_advice import with_loader_advice

STALL_SHARE = 0.05

_MOST, _SOME = 0.5, 0.25
_STEPS_LISTED = 10
_SOME_LAG_MS = 1.0


def stall(account: Account) -> Iterator[Finding]:
    """All ranks stand still together, so the lead's steps show the pauses of any."""
    lead = account.lead
    if lead is None or (profile := lead.profile) is None or lead.steps.includes_warm_up:
        return
    pauses = LongSteps.of(profile)
    collector = max(account.ranks, key=exposed_gc_ms)
    gc_ms = exposed_gc_ms(collector)
    if gc_ms >= max(STALL_SHARE * profile.step_ms, _MOST * pauses.ms):
        yield _collections(collector, Cost.of_step(gc_ms, profile.step_ms))
    elif pauses.ms >= STALL_SHARE * profile.step_ms and not pauses.may_be_chance:
        rank, part = _place_of(pauses, [lead, *account.ranks], profile.step_ms)
        is_pause = not _is_ordinary(part, account.profiles[rank], pauses)
        if is_pause and not _gpu_worked_on(account, rank, part, pauses):
            yield _long_steps(pauses, account, lead, rank, part)


def _is_ordinary(part: Part, profile: StepProfile, pauses: LongSteps) -> bool:
    """Batches come in bursts, and accumulated gradients are reduced and applied every few steps."""
    roles = {outer.site.role for outer in profile.parts[1:] if part in outer.walk()}
    if "data" in roles:
        return not pauses.are_rare
    # A rare collective that no optimizer follows is rather a barrier around saving or logging.
    optimizer_calls = [p.stats.calls for p in profile.parts if p.site.role == "optimizer"]
    reduces = "collective" in roles and (not pauses.are_rare or part.stats.calls in optimizer_calls)
    return part.calls < _MOST and (reduces or "optimizer" in roles)


def _gpu_worked_on(account: Account, rank: Rank, part: Part, pauses: LongSteps) -> bool:
    """Long steps that keep the GPU busy have more to do, and are no pauses."""
    profile = account.profiles[rank]
    if not profile.step.on_gpu:
        return False
    if (busy := account.working_share(rank)) is not None:
        return (1 - busy) * profile.step_ms < _MOST * pauses.ms
    if pauses.is_sampled:  # only the lag of a rare region is surely that of a long step
        return part.calls < _MOST and (part.lag_ms or 0.0) > _SOME_LAG_MS
    rarely = 100 * _MOST * pauses.count / pauses.steps
    lags = [(p.stats.lag_ms.percentile(rarely), median_ms(p.stats.lag_ms)) for p in profile.parts]
    return all((low or 0.0) > max(_MOST * usual, _SOME_LAG_MS) for low, usual in lags)


def _place_of(pauses: LongSteps, ranks: Sequence[Rank], step_ms: float) -> tuple[Rank, Part]:
    """The innermost region that holds most of the pauses, and waits for no other rank."""
    places = [
        (rank, _innermost(pauses, rank.profile.step))
        for rank in ranks
        if rank.profile and rank.profile.step_ms <= (1 + STALL_SHARE) * step_ms  # see Account.lead
    ]
    return min(places, key=lambda p: (p[1].may_hold_collective, p[1].site.kind == "step"))


def _innermost(pauses: LongSteps, part: Part) -> Part:
    inner = max(part.children, key=pauses.ms_in, default=None)
    holds_most = inner is not None and pauses.ms_in(inner) >= _MOST * pauses.ms
    return _innermost(pauses, inner) if inner and holds_most else part


def _long_steps(pauses: LongSteps, account: Account, lead: Rank, rank: Rank, part: Part) -> Finding:
    profile, stacks = account.profiles[lead], _stacks_in(pauses, rank)
    place = "some steps" if pauses.is_sampled and part.site.kind == "step" else own_code_of(part)
    location = busiest_line(stacks)
    finding = Finding(
        "stall",
        f"Training pauses at {location}" if location else f"Training pauses in {place}",
        [
            *_which_steps(pauses, rank),
            *(f"Some of that is at {line}." for line in other_lines(stacks)),
        ],
        Cost.of_step(pauses.ms, profile.step_ms),
        "Do that less often or in the background. If it is meant, put it in a timer.phase()."
        if location
        else "Find what runs in those steps, such as saving or logging, and do it less often or in "
        "the background. If it is meant, put it in a timer.phase().",
        region=part.path,
        rank=rank.number,
        location=location,
        figures={
            "pauses": pauses.count,
            "pause_ms": pauses.each_ms,
            "every_steps": pauses.steps / pauses.count,
        },
    )
    loading = {stack: time for stack, time in stacks.items() if stack.activity in LOADING}
    if part.site.role != "data" and ms_of(loading) <= _MOST * ms_of(stacks):
        return finding
    advised = with_loader_advice(finding, account, rank, loading or stacks)
    if advised.cause in ("worker_restart", "cpu_limit"):
        return advised
    return replace(finding, advice=_rare_wait_advice(rank), location=advised.location)


def _rare_wait_advice(rank: Rank) -> str:
    loader = rank.probes.loader
    if loader is None:
        return "If that is where an epoch begins, see that persistent_workers is on."
    if not loader.num_workers:
        return "num_workers is 0. With workers, batches are made ahead, and ride out a slow one."
    return f"prefetch_factor is {loader.prefetch_factor}. Raise it, to ride out a slow batch."


def _stacks_in(pauses: LongSteps, rank: Rank) -> Stacks:
    """Those that held the GPU up, and were seen mostly in long steps."""
    least_ms = pauses.usual_ms + _MOST * pauses.each_ms
    stacks = rank.steps.stacks.items()
    long = {s: t for s, t in stacks if t.step_ms >= least_ms and s.is_queue_empty is not False}
    step_ms = rank.profile.step_ms if rank.profile else 0.0
    is_enough = ms_of(long) * step_ms >= _SOME * pauses.ms * ms_of(rank.steps.stacks)
    return long if is_enough else {}


def _which_steps(pauses: LongSteps, rank: Rank) -> Iterator[str]:
    """Each point tells of its slowest step only, so some may be missing."""
    least_ms, steady = pauses.usual_ms + _MOST * pauses.each_ms, rank.steps.steady
    steps = sorted(
        step for ms, step in heapq.nlargest(pauses.count, rank.steps.slowest) if ms >= least_ms
    )
    is_all_through = len(steps) > 1 and steps[-1] - steps[0] >= _MOST * pauses.steps
    how_often = f", about one in {pauses.steps / pauses.count:,.0f}," if is_all_through else ""
    yield (
        f"{pauses.count:,} of {counted(pauses.steps, 'step')}{how_often} took "
        f"{units.millis(pauses.each_ms)} more than the usual {units.millis(pauses.usual_ms)}."
    )
    if len(steps) > 1:
        names = units.listed([f"{step:,}" for step in steps], _STEPS_LISTED)
        yield f"{'They' if len(steps) == pauses.count else 'Among them'} were steps {names}."
    longest = units.millis(steady.slowest_ms)
    yield f"The longest on the host was step {steady.slowest:,}, with {longest}."


def _collections(rank: Rank, cost: Cost) -> Finding:
    steady = rank.steps.steady
    location = busiest_line({s: t for s, t in rank.steps.stacks.items() if s.call == "collect"})
    advice = (
        "Hold large tables in arrays rather than in lists of objects, and take any gc.collect() "
        "out of the step. gc.freeze() spares the objects that exist when it is called."
    )
    return Finding(
        "stall",
        "Training pauses for Python's garbage collector",
        [
            f"Long collections took {units.millis(steady.long_gc_ms)} in all, and up to "
            f"{units.millis(steady.longest_gc_ms)} at a time."
        ],
        cost,
        "Take that call out of the loop: Python collects by itself." if location else advice,
        rank=rank.number,
        location=location,
        cause="garbage_collection",
        figures={"pause_ms": steady.longest_gc_ms},
    )

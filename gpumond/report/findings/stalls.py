"""Pauses within training: steps that take far longer than the rest, and garbage collection."""

from collections.abc import Iterator, Sequence

from gpumond.model import units
from gpumond.model.text import counted
from gpumond.report.analyse.account import Account
from gpumond.report.analyse.pauses import LongSteps, exposed_gc_ms, median_ms
from gpumond.report.analyse.ranks import Rank
from gpumond.report.analyse.step_profile import Part, StepProfile
from gpumond.report.findings.finding import Cost, Finding, own_code_of

STALL_SHARE = 0.05

_MOST = 0.5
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
            yield _long_steps(pauses, profile, rank, part)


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
    if (busy := account.busy_share(rank)) is not None:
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


def _long_steps(pauses: LongSteps, profile: StepProfile, rank: Rank, part: Part) -> Finding:
    every = pauses.steps / pauses.count
    how_often = f", about one in {every:,.0f}," if pauses.count > 1 else ""
    evidence = [
        f"{pauses.count:,} of {counted(pauses.steps, 'step')}{how_often} took "
        f"{units.millis(pauses.each_ms)} more than the usual {units.millis(pauses.usual_ms)}.",
        f"The longest on the host was step {rank.steps.steady.slowest:,}, "
        f"with {units.millis(rank.steps.steady.slowest_ms)}.",
    ]
    advice = (
        "Find what runs in those steps, such as saving, logging or recompiling, and do it less "
        "often or in the background. If it is meant, put it in a timer.phase()."
    )
    if part.site.role == "data":
        advice = (
            "If that is where an epoch or a shard begins, use persistent_workers=True, and a "
            "larger prefetch_factor."
        )
    place = "some steps" if pauses.is_sampled and part.site.kind == "step" else own_code_of(part)
    return Finding(
        "stall",
        f"Training pauses in {place}",
        evidence,
        Cost.of_step(pauses.ms, profile.step_ms),
        advice,
        region=part.path,
        rank=rank.number,
        figures={"pauses": pauses.count, "pause_ms": pauses.each_ms, "every_steps": every},
    )


def _collections(rank: Rank, cost: Cost) -> Finding:
    steady = rank.steps.steady
    return Finding(
        "stall",
        "Training pauses for Python's garbage collector",
        [
            f"Long collections took {units.millis(steady.long_gc_ms)} in all, and up to "
            f"{units.millis(steady.longest_gc_ms)} at a time."
        ],
        cost,
        "Call gc.freeze() once the data and the model are loaded, and take any gc.collect() out "
        "of the step. Hold large tables in arrays rather than in lists of objects.",
        rank=rank.number,
        figures={"pause_ms": steady.longest_gc_ms},
    )

"""A run that has become slower than it was."""

from collections.abc import Iterator
from dataclasses import replace

from gpumond.model.locations import Location
from gpumond.model.printing import units
from gpumond.report.analyse.account import Account
from gpumond.report.analyse.probe_log import callers_of
from gpumond.report.analyse.ranks import Rank
from gpumond.report.analyse.steps.changes import Change, slowdown_in
from gpumond.report.analyse.steps.profile import Part, StepProfile
from gpumond.report.analyse.steps.series import StepBatch
from gpumond.report.findings.finding import Cost, Finding, own_code_of

_LEAST_SHARE = 0.05  # of the run, for one that has passed
_LEAST_PASSING_S = 5.0
_LEAST_MS = 0.2
_MOST = 0.5
_LINE_SHARE = 0.35  # of the growth; few samples tell it roughly
_CALLER_SHARE = _LINE_SHARE / 2
_CHANGED = 0.05
_HARDWARE = {
    "utilization": ("utilization", "%"),
    "clocks/sm_mhz": ("clock", " MHz"),
    "temperature/celsius": ("temperature", " C"),
    "power/watts": ("power", " W"),
}


def slowdown(account: Account) -> Iterator[Finding]:
    """All ranks slow down together, so the lead's steps show it."""
    lead = account.lead
    if lead is None or (profile := lead.profile) is None or lead.steps.has_several_loops:
        return
    every_step = profile.step.stats.host_ms if profile.is_sampled else profile.step.times
    change = slowdown_in(lead.steps.series.batches(), every_step.deviation() or 0.0)
    if change is None or change.after_ms - change.before_ms < _LEAST_MS:
        return
    cost = Cost.of_step(change.lost_ms / profile.steps, profile.step_ms)
    share_now = 1 - change.before_ms / change.after_ms
    if change.until_step is None:
        grown = units.millis(change.after_ms - change.before_ms)
        text = f"{grown} of each step by now ({units.percent(share_now)})"
        cost = Cost(text, cost.ms_per_step, cost.share)
    elif (cost.share or 0.0) < _LEAST_SHARE or change.lost_ms < _LEAST_PASSING_S * 1e3 * share_now:
        return
    rank, part, location = _place_of(change, account, lead, profile)
    finding = Finding(
        "slowdown",
        _title(change) + (f", in {own_code_of(part)}" if part.site.kind != "step" else ""),
        [*_growth(change, rank, part, location), *_hardware(change, account, rank)],
        cost,
        _advice(change, location is not None),
        region=part.path,
        rank=rank.number,
        location=location,
        figures={
            "from_step": change.from_step,
            "until_step": change.until_step,
            "before_ms": change.before_ms,
            "after_ms": change.after_ms,
        },
        weight=share_now if change.until_step is None else cost.share,
    )
    yield _with_wait_for_a_core(finding, change, rank) or finding


def _with_wait_for_a_core(finding: Finding, change: Change, rank: Rank) -> Finding | None:
    """If that wait's share grew. All the host's work then grows alike, so no line is to blame."""
    before, after = (_same_steps(rank, batch) for batch in (change.before, change.after))
    if not before.in_steps_s or after.preempted <= before.preempted:
        return None
    at_the_old_share_ms = change.after_ms * (1 - after.preempted) / (1 - before.preempted)
    if change.after_ms - at_the_old_share_ms < _MOST * (change.after_ms - change.before_ms):
        return None
    then = units.millis(before.preempted * change.before_ms)
    now = units.millis(after.preempted * change.after_ms)
    return replace(
        finding,
        title=f"{_title(change)}, waiting for a CPU core",
        evidence=[
            f"The loop's wait for a core grew from {then} to {now} a step.",
            *finding.evidence,
        ],
        advice=f"Find what began to use the job's cores at step {change.from_step:,}: another "
        "program, or more threads or workers of its own.",
        location=None,
        cause="cpu_limit",
    )


def _title(change: Change) -> str:
    before, after = units.millis(change.before_ms), units.millis(change.after_ms)
    if change.is_drift:
        return f"From step {change.from_step:,} on, steps grow steadily from {before} to {after}"
    until = "on," if change.until_step is None else f"to {change.until_step:,},"
    return f"From step {change.from_step:,} {until} steps take {after} instead of {before}"


def _advice(change: Change, has_line: bool) -> str:
    if change.is_drift:
        return (
            "Look for something that each step makes longer and goes through again: a list, a "
            "string, hooks that are added anew, or a graph that is never detached."
        )
    if has_line:
        return f"Find what that line does differently from step {change.from_step:,} on."
    return (
        f"Find what changed at step {change.from_step:,}: in the program (layers unfrozen, longer "
        "inputs, another shard) or around it (another process, a hot card, a slow disk)."
    )


def _place_of(
    change: Change, account: Account, lead: Rank, profile: StepProfile
) -> tuple[Rank, Part, Location | None]:
    """Where it grew, on a rank that does not merely wait for the others there."""
    places = []
    for rank, own in {lead: profile, **account.profiles}.items():
        before, after = (_same_steps(rank, batch) for batch in (change.before, change.after))
        grown_ms = change.after_ms - change.before_ms
        if before.count and after.count:
            part = _grown_part(own.step, before, after, grown_ms)
            places.append((rank, part, _grown_line(before, after, grown_ms)))
    return min(places, key=lambda place: place[1].may_hold_collective)


def _same_steps(rank: Rank, steps: StepBatch) -> StepBatch:
    same = StepBatch()
    for batch in rank.steps.series.batches():
        if (
            steps.began <= (batch.began + batch.ended) / 2 <= steps.ended
            or batch.first == steps.first
        ):
            same.merge(batch)
    return same


def _ms_in(part: Part, batch: StepBatch) -> float:
    return batch.regions[part.site].ms / batch.count if part.site in batch.regions else 0.0


def _grown_part(part: Part, before: StepBatch, after: StepBatch, grown_ms: float) -> Part:
    for child in part.children:
        if _ms_in(child, after) - _ms_in(child, before) >= _MOST * grown_ms:
            return _grown_part(child, before, after, grown_ms)
    return part


def _grown_line(before: StepBatch, after: StepBatch, grown_ms: float) -> Location | None:
    growth = {line: after.ms_at(line) - before.ms_at(line) for line in after.lines}
    line = max(growth, key=growth.__getitem__, default=None)
    return line if line and growth[line] >= _LINE_SHARE * grown_ms else None


def _growth(change: Change, rank: Rank, part: Part, line: Location | None) -> Iterator[str]:
    before, after = (_same_steps(rank, batch) for batch in (change.before, change.after))
    if part.site.kind != "step":
        then, now = (units.millis(_ms_in(part, batch)) for batch in (before, after))
        yield f"{part.path!r} grew from {then} to {now} a step."
    if line:
        then, now = (units.millis(batch.ms_at(line)) for batch in (before, after))
        yield f"The time that {line} holds a step up grew from {then} to {now}."
        # The series does not tell which caller grew, so name all that took long enough.
        if callers := callers_of(line, rank.steps.stacks, _CALLER_SHARE * change.lost_ms):
            yield f"It is called from {units.listed(callers)}."
    yield f"So far that has cost {units.duration(change.lost_ms / 1e3)}."


def _hardware(change: Change, account: Account, rank: Rank) -> Iterator[str]:
    for gpu in account.gpus_of(rank)[:1]:
        changes, is_known = [], False
        for tag, (name, unit) in _HARDWARE.items():
            then, now = (
                gpu.trend.mean(tag, b.began, b.ended) for b in (change.before, change.after)
            )
            is_known |= then is not None and now is not None
            if then and now is not None and abs(now / then - 1) >= _CHANGED:
                changes.append(f"{name} went from {then:.0f} to {units.whole(now, unit)}")
        if changes:
            yield f"On {gpu.name}, {units.listed(changes)}."
        elif is_known:
            yield f"The utilization, clock, temperature and power of {gpu.name} stayed the same."

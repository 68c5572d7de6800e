"""The report's first line."""

from collections.abc import Sequence

from gpumond.model.captures import capture_of
from gpumond.model.printing import units
from gpumond.model.printing.text import counted
from gpumond.report.analyse.account import Account
from gpumond.report.analyse.crashes import in_order_of_failing
from gpumond.report.analyse.job_figures import (
    CUT_OFF,
    FAILED,
    SILENT_AFTER_S,
    JobFigures,
    StepFigures,
)
from gpumond.report.analyse.lines.causes import IN_MODEL
from gpumond.report.analyse.ranks import Rank
from gpumond.report.analyse.steps.profile import StepProfile
from gpumond.report.findings.capture.kernel_advice import at_place
from gpumond.report.findings.finding import Finding

UNEXPLAINED = "Not explained"

_UNTIMED_SHARE = 0.3
_EXPLAINED_SHARE = 0.5


def verdict_of(found: Sequence[Finding], job: JobFigures | None, account: Account) -> str:
    ending = _bad_ending(job, account)
    is_told = found and found[0].kind in ("crash", "hang") and not found[0].figures.get("ended")
    if is_told and (not account.command_error or in_order_of_failing(account.ranks)):
        ending = ""
    nothing = "Nothing" if ending else "Healthy: nothing"
    if found:
        verdict = _of_findings(found)
    elif job and job.steps:
        verdict = _of_steps(job, job.steps, account, ended_well=not ending)
    elif job:
        verdict = "Nothing wrong was found, but no training step was timed."
    elif not account.gpus:
        return ending
    else:
        verdict = f"{nothing} wrong was found on {counted(len(account.gpus), 'GPU')}."
    if ending:
        verdict = f"{ending} {verdict}"
    if any(gpu.header.source == "replay" for gpu in account.gpus):
        return f"REPLAY of a recording: {verdict}"
    return verdict


def _bad_ending(job: JobFigures | None, account: Account) -> str:
    if job and (failed := [rank.rank for rank in job.ranks if rank.state == FAILED]):
        first = next((r.number for r in in_order_of_failing(account.ranks) if r.ending), failed[0])
        return f"{f'Rank {first}' if job.ranks[1:] else 'The run'} ended with {job.error}."
    if command := account.command:
        if command.error:
            return f"The command ended with {command.error} before it timed any region."
        how = "." if command.ended else ": it is starting, has no timer, or was killed."
        return f"The latest command has timed no region{how}"
    if account.command_error:
        return f"The command ended with {account.command_error}."
    if job and job.state == CUT_OFF:
        silent_s = max(rank.silent_s for rank in account.ranks)
        if silent_s >= SILENT_AFTER_S:
            held = units.duration(silent_s)
            return f"The run stayed on its GPU for {held} after its last region."
        return "The run was killed, or hangs."
    return ""


def _of_findings(found: Sequence[Finding]) -> str:
    """Where, what, and how much."""
    first = found[0]
    more = f" ({counted(len(found) - 1, 'more finding')})" if found[1:] else ""
    return f"{first.placed_title}. Cost: {first.cost.text}.{more}"


def _of_steps(job: JobFigures, steps: StepFigures, account: Account, *, ended_well: bool) -> str:
    """For a run without findings. It is healthy only if its time is accounted for."""
    assert account.lead
    assert account.lead.profile
    pace = f"{counted(steps.count, 'step')} of {units.millis(steps.mean_ms)}"
    share, bound = _what_bounds(account, account.lead, account.lead.profile)
    if share < _EXPLAINED_SHARE:
        return (
            f"{UNEXPLAINED}: what takes {units.percent(1 - share)} of its {pace} is not known. "
            "Stack samples tell, in a run of some seconds with `stacks` on."
        )
    verdict = f"{'Healthy: nothing' if ended_well else 'Nothing'} was found to slow its {pace}."
    if (wall := job.wall).untimed_s > _UNTIMED_SHARE * wall.total_s:
        verdict += f" But {units.percent(wall.untimed_s / wall.total_s)} of the run is untimed."
    return f"{verdict} {bound}"


def _dearest_operator(account: Account, rank: Rank) -> str | None:
    operators = capture_of(account.captures, rank.number).operators if account.captures else ()
    if not operators:
        return None
    return f"The most time goes to {operators[0].name}{at_place(operators[0])}."


def _dearest_own_code(rank: Rank) -> str | None:
    """On a CPU, samples do not tell a model's arithmetic from slow Python within it."""
    if (lines := rank.lines) is None:
        return None
    spot = max(lines.host, key=lambda each: each.ms, default=None)
    if spot is None or spot.location is None or spot.ms < lines.least_ms:
        return None
    share = units.percent(spot.ms / lines.step_ms)
    return f"Of your own code, {spot.location} takes the most, with {share}."


def _what_bounds(account: Account, rank: Rank, profile: StepProfile) -> tuple[float, str]:
    """The share of a step that is known to be work, and in words what that is."""
    share = account.working_share(rank)
    if not profile.step.on_gpu:
        if share is None:
            share = 1 - profile.step.own_ms / profile.step.ms if profile.step.ms else 1.0
        what = "the model" if any(p.site.role in IN_MODEL for p in profile.parts) else "its regions"
        operators = _dearest_operator(account, rank) or "The operators were not examined."
        bound = f"It is bound by {what} on the CPU, with {units.percent(share)} of a step."
        return share, " ".join(filter(None, (bound, _dearest_own_code(rank), operators)))
    kernels = "Its kernels were not examined: `gpumond run --capture` does that."
    kernels = _dearest_operator(account, rank) or kernels
    if share is not None:
        return (
            share,
            f"It is bound by the GPU, which works {units.percent(share)} of the time. {kernels}",
        )
    starved_ms = sum(part.own_ms for part in profile.parts if part.empties_queue)
    share = 1 - starved_ms / profile.step.ms if profile.step.ms else 1.0
    return share, f"It is bound by the GPU, which the host stays ahead of. {kernels}"

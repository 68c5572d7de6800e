"""The report's first line."""

from collections.abc import Sequence

from gpumond.model import units
from gpumond.model.text import counted
from gpumond.report.analyse.account import Account
from gpumond.report.analyse.job_figures import JobFigures, StepFigures
from gpumond.report.analyse.lines.causes import IN_MODEL
from gpumond.report.analyse.ranks import Rank
from gpumond.report.analyse.step_profile import StepProfile
from gpumond.report.findings.finding import Finding

_UNTIMED_SHARE = 0.3
_EXPLAINED_SHARE = 0.5


def of_findings(found: Sequence[Finding]) -> str:
    """Where, what, and how much."""
    first = found[0]
    more = f" ({counted(len(found) - 1, 'more finding')})" if found[1:] else ""
    return f"{first.placed_title}. Cost: {first.cost.text}.{more}"


def of_steps(job: JobFigures, steps: StepFigures, account: Account, *, ended_well: bool) -> str:
    """For a run without findings. It is healthy only if its time is accounted for."""
    assert account.lead
    assert account.lead.profile
    pace = f"{counted(steps.count, 'step')} of {units.millis(steps.mean_ms)}"
    share, bound = _what_bounds(account, account.lead, account.lead.profile)
    if share < _EXPLAINED_SHARE:
        return (
            f"Not explained: what takes {units.percent(1 - share)} of its {pace} is not known. "
            "Stack samples tell, in a run of some seconds with `stacks` on."
        )
    verdict = f"{'Healthy: nothing' if ended_well else 'Nothing'} was found to slow its {pace}."
    if (wall := job.wall).untimed_s > _UNTIMED_SHARE * wall.total_s:
        verdict += f" But {units.percent(wall.untimed_s / wall.total_s)} of the run is untimed."
    return f"{verdict} {bound}"


def _what_bounds(account: Account, rank: Rank, profile: StepProfile) -> tuple[float, str]:
    """The share of a step that is known to be work, and in words what that is."""
    share = account.working_share(rank)
    if not profile.step.on_gpu:
        if share is None:
            share = 1 - profile.step.own_ms / profile.step.ms if profile.step.ms else 1.0
        what = "the model" if any(p.site.role in IN_MODEL for p in profile.parts) else "its regions"
        return share, (
            f"It is bound by {what} on the CPU, with {units.percent(share)} of a step. "
            "The operators were not examined."
        )
    kernels = "Its kernels were not examined: `gpumond run --capture` does that."
    if share is not None:
        return (
            share,
            f"It is bound by the GPU, which works {units.percent(share)} of the time. {kernels}",
        )
    starved_ms = sum(part.own_ms for part in profile.parts if part.empties_queue)
    share = 1 - starved_ms / profile.step.ms if profile.step.ms else 1.0
    return share, f"It is bound by the GPU, which the host stays ahead of. {kernels}"

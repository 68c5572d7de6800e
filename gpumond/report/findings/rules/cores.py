"""A loop that is ready to run, and has to wait for a CPU core."""

from gpumond.model.printing import units
from gpumond.report.analyse.account import Account
from gpumond.report.analyse.cpu_use import CpuUse, cpu_use, lost_ms, lost_to_workers_ms
from gpumond.report.analyse.ranks import Rank
from gpumond.report.analyse.steps.profile import StepProfile
from gpumond.report.findings.finding import Cost, Finding, cores_in_use, more_cores, per_rank

CORE_SHARE = 0.15


@per_rank
def short_of_cores(account: Account, rank: Rank, profile: StepProfile) -> Finding | None:
    """What the DataLoader's workers take is left to `input_bound`."""
    if (use := cpu_use(rank, account.ranks)) is None:
        return None
    cost_ms = lost_ms(account, rank, profile, use.preempted)
    cost_ms -= lost_to_workers_ms(account, rank, profile)
    if cost_ms <= CORE_SHARE * profile.step_ms:
        return None
    title, advice = _title_and_advice(use)
    return Finding(
        "launch_bound",
        title,
        [
            f"For {units.percent(use.preempted)} of the time the loop is ready to run, and waits "
            "for a core.",
            cores_in_use(use),
        ],
        Cost.of_step(cost_ms, profile.step_ms),
        advice,
        cause="cpu_limit",
    )


def _title_and_advice(use: CpuUse) -> tuple[str, str]:
    if use.is_full:
        return (
            "The job has more threads and processes at work than cores",
            f"{more_cores(use)} Or run fewer threads (OMP_NUM_THREADS) or processes.",
        )
    if use.may_be_full_in_bursts:
        return (
            "The loop waits for a CPU core",
            "See with top what runs beside it. If that is the job's own threads or workers, in "
            "bursts, run fewer of them. If it is other programs, give the job cores of its own.",
        )
    return (
        "Other programs take the loop's CPU",
        "Find them with top, and move or end them. Or give the job cores of its own.",
    )

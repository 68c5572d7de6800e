"""A loop that is ready to run, and has to wait for a CPU core."""

from gpumond.model import units
from gpumond.report.analyse.account import Account
from gpumond.report.analyse.cpu_use import CpuUse, cpu_use
from gpumond.report.analyse.ranks import Rank
from gpumond.report.analyse.step_profile import StepProfile
from gpumond.report.findings.finding import Cost, Finding, per_rank

CORE_SHARE = 0.15


@per_rank
def short_of_cores(account: Account, rank: Rank, profile: StepProfile) -> Finding | None:
    """What the DataLoader's workers take is left to `input_bound`."""
    if (use := cpu_use(rank, account.ranks)) is None:
        return None
    lost_ms = _lost_ms(account, rank, profile, use.preempted)
    lost_ms -= lost_to_workers_ms(account, rank, profile)
    if lost_ms < CORE_SHARE * profile.step_ms:
        return None
    title = "Other programs take the loop's CPU"
    advice = "Find them with top, and move or end them. Or give the job cores of its own."
    if use.is_full:
        title = "The job has more threads and processes at work than cores"
        advice = f"{more_cores(use)} Or run fewer threads (OMP_NUM_THREADS) or processes."
    return Finding(
        "launch_bound",
        title,
        [
            f"For {units.percent(use.preempted)} of the time the loop is ready to run, and waits "
            "for a core.",
            cores_in_use(use),
        ],
        Cost.of_step(lost_ms, profile.step_ms),
        advice,
        cause="cpu_limit",
    )


def lost_to_workers_ms(account: Account, rank: Rank, profile: StepProfile) -> float:
    """Workers that share the loop's cores slow all its work, though their batches are on time."""
    use, loader = cpu_use(rank, account.ranks), rank.probes.loader
    if not (use and use.is_full and loader and loader.num_workers):
        return 0.0
    return _lost_ms(account, rank, profile, use.crowded)


def _lost_ms(account: Account, rank: Rank, profile: StepProfile, share: float) -> float:
    """What a step loses if its thread has no core for this share of the time."""
    if not profile.step.on_gpu:
        return share * profile.step_ms
    if (busy := account.working_share(rank)) is None:
        return 0.0
    # A host that spins in a sync, or runs ahead of its GPU, has time to lose.
    spinning_ms = sum(spot.hidden_ms for spot in rank.lines.blocked) if rank.lines else 0.0
    idle_ms = (1 - busy) * profile.step_ms - rank.data_wait_ms[0]
    return max(min(share * (profile.step_ms - spinning_ms), idle_ms), 0.0)


def cores_in_use(use: CpuUse) -> str:
    return f"The job keeps {use.cores:.1f} of its {_cores(use.limit)} busy."


def more_cores(use: CpuUse) -> str:
    setting = "a container's CPU limit" if use.is_quota else "--cpus-per-task, or taskset"
    return f"The job has {_cores(use.limit)}: ask for more ({setting})."


def _cores(count: float) -> str:
    return f"{count:g} core{'s' * (count != 1)}"

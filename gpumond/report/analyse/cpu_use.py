"""The cores that a job keeps busy, against those that it may use, and what a lack costs."""

from collections.abc import Sequence
from dataclasses import dataclass

from gpumond.report.analyse.account import Account
from gpumond.report.analyse.ranks import Rank
from gpumond.report.analyse.steps.profile import StepProfile

_FULL_SHARE = 0.85


@dataclass(frozen=True)
class CpuUse:
    cores: float
    limit: float
    is_quota: bool  # a cgroup's, as opposed to an affinity
    ranks: int  # that share the limit
    preempted: float  # the share of the time in which the rank's loop waits for a core
    crowded: float  # that in which its children keep it from one

    @property
    def is_full(self) -> bool:
        return self.cores >= _FULL_SHARE * self.limit

    @property
    def may_be_full_in_bursts(self) -> bool:
        """Whether it uses enough to fill its cores while the loop waits, and one core otherwise."""
        return self.cores >= _FULL_SHARE * (self.preempted * self.limit + 1 - self.preempted)


def cpu_use(rank: Rank, ranks: Sequence[Rank]) -> CpuUse | None:
    """During training, with the workers, and with the ranks that have the same cores."""
    steady = rank.steps.steady
    if (own := rank.probes.resources) is None or steady.cores is None:
        return None
    sharing = [
        other.steps.steady.cores or 0.0
        for other in ranks
        if (theirs := other.probes.resources)
        and (other.process.host, theirs.cpus, theirs.first_cpu)
        == (rank.process.host, own.cpus, own.first_cpu)
    ]
    limit = min(own.cpus, own.cpu_quota or own.cpus)
    is_quota = limit < own.cpus
    return CpuUse(sum(sharing), limit, is_quota, len(sharing), steady.preempted, steady.crowded)


def lost_to_workers_ms(account: Account, rank: Rank, profile: StepProfile) -> float:
    """Workers that share the loop's cores slow all its work, though their batches are on time."""
    use, loader = cpu_use(rank, account.ranks), rank.probes.loader
    if not (use and use.is_full and loader and loader.num_workers):
        return 0.0
    return lost_ms(account, rank, profile, use.crowded)


def lost_ms(account: Account, rank: Rank, profile: StepProfile, share: float) -> float:
    """What a step loses if its thread has no core for this share of the time."""
    if not profile.step.on_gpu:
        return share * profile.step_ms
    if (busy := account.working_share(rank)) is None:
        return 0.0
    # A host that spins in a sync, or runs ahead of its GPU, has time to lose.
    spinning_ms = sum(spot.hidden_ms for spot in rank.lines.blocked) if rank.lines else 0.0
    idle_ms = (1 - busy) * profile.step_ms - rank.data_wait_ms[0]
    return max(min(share * (profile.step_ms - spinning_ms), idle_ms), 0.0)

"""The cores that a job keeps busy, against those that it may use."""

from collections.abc import Sequence
from dataclasses import dataclass

from gpumond.report.analyse.ranks import Rank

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
    crowded = steady.crowded_s / steady.cpu_span_s
    return CpuUse(sum(sharing), limit, limit < own.cpus, len(sharing), steady.preempted, crowded)

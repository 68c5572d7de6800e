"""One GPU's processes, added up by user, Slurm job and pod."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from gpumond.model.samples import Process

MOST_OWNERS = 8


class OwnerLabels(NamedTuple):
    """An owner's labels. Prometheus puts `job` and `pod` on the target, so we avoid those names."""

    user: str
    slurm_job: str = ""
    pod_uid: str = ""


_OTHERS = OwnerLabels("(others)")


def usage_by_owner(processes: Iterable[Process]) -> dict[OwnerLabels, dict[str, float]]:
    """The owners with the most memory are named. The rest are merged, so that sums stay right."""
    groups = defaultdict(list)
    for process in processes:
        owner = process.owner
        labels = OwnerLabels(owner.user or "(unknown)", owner.slurm_job or "", owner.pod or "")
        groups[labels].append(process)
    ranked = sorted(groups, key=lambda key: (-sum(p.memory_mib or 0 for p in groups[key]), key))
    for labels in ranked[MOST_OWNERS:]:
        groups[_OTHERS] += groups.pop(labels)
    return {labels: _usage(group) for labels, group in groups.items()}


def _usage(processes: Sequence[Process]) -> dict[str, float]:
    figures = {
        "processes": len(processes),
        "memory_mib": _if_all_known(sum, [process.memory_mib for process in processes]),
        "percent": _if_all_known(sum, [process.utilization for process in processes]),
        "idle_s": _if_all_known(min, [process.idle_s for process in processes if process.compute]),
    }
    return {figure: value for figure, value in figures.items() if value is not None}


def _if_all_known(
    combine: Callable[[list[float]], float], values: Sequence[float | None]
) -> float | None:
    known = [value for value in values if value is not None]
    return combine(known) if known and len(known) == len(values) else None

"""The rules, each of which may give a finding, and their ranking. docs/report.md states them."""

import dataclasses
from collections.abc import Iterator, Sequence

from gpumond.model import units
from gpumond.report.findings import hardware, memory, pace, stalls, stragglers
from gpumond.report.findings.finding import Finding
from gpumond.report.load.case import Case
from gpumond.report.load.ranks import Rank

_PACE_RULES = (pace.host_sync, pace.input_bound, pace.launch_bound)
_GPUS_TOLD_APART = 4


def find(case: Case) -> list[Finding]:
    """The gravest first."""
    delays, stall = stragglers.delays(case), stalls.stall(case)
    late = {delay.rank for delay in delays}
    straggler = stragglers.straggler(case, delays)
    uneven = None if delays or stall else stragglers.uneven_loaders(case)
    # While ranks wait for each other, their GPUs spin in a narrow kernel or stand still.
    echoes: tuple[str, ...] = ("low_sm_activity", "launch_bound") if delays or uneven else ()
    echoes += ("input_bound",) if uneven else ()
    others = [
        *_of_pace(case, [rank for rank in case.ranks if rank not in late]),
        *memory.memory_leaks(case),
        memory.memory_pressure(case),
        *_of_hardware(case),
    ]
    if stall and straggler and _is_most_of(stall, straggler):
        straggler = None
    found = [straggler, stall, uneven, *(f for f in others if f and f.kind not in echoes)]
    return _ranked([finding for finding in found if finding])


def _is_most_of(part: Finding, whole: Finding) -> bool:
    return part.rank == whole.rank and _weight(part) >= _weight(whole) / 2


def _of_pace(case: Case, ranks: Sequence[Rank]) -> Iterator[Finding]:
    """Each rule's worst rank. What ails only a straggler is said as such."""
    for rule in _PACE_RULES:
        found = [
            dataclasses.replace(finding, rank=rank.number)
            for rank in ranks
            if rank.profile and (finding := rule(case, rank, rank.profile))
        ]
        if found:
            yield _standing_for(found, "ranks", [finding.rank for finding in found])


def _of_hardware(case: Case) -> Iterator[Finding]:
    """One for each GPU or, where a job has the same on many, one for all."""
    for rule in hardware.RULES:
        found = [finding for gpu in case.gpus if (finding := rule(case, gpu))]
        if len(found) > _GPUS_TOLD_APART and case.job and rule is not hardware.gpu_fault:
            yield _standing_for(found, "GPUs", [finding.gpu for finding in found])
        else:
            yield from found


def _standing_for(found: Sequence[Finding], noun: str, names: Sequence[object]) -> Finding:
    worst = max(found, key=_weight)
    if len(found) == 1:
        return worst
    also = f"This is the worst of {len(found)} {noun} that have it: {units.listed(names)}."
    return dataclasses.replace(worst, evidence=[*worst.evidence, also])


def _weight(finding: Finding) -> float:
    return (finding.cost.share or 0.0) if finding.weight is None else finding.weight


def _ranked(findings: Sequence[Finding]) -> list[Finding]:
    def place(finding: Finding) -> tuple[float, int]:
        effects = [_weight(other) for other in findings if other.kind in finding.explains]
        return max([_weight(finding), *effects]), len(effects)

    return sorted(findings, key=place, reverse=True)

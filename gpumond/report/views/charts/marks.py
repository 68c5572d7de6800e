"""When each finding took place."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpumond.report.analyse.account import Account
from gpumond.report.analyse.hangs import hang_of
from gpumond.report.analyse.ranks import Rank
from gpumond.report.analyse.steps.series import StepBatch
from gpumond.report.findings.finding import Finding
from gpumond.report.period import Period
from gpumond.report.views.charts.panels import batches_of, gaps_of


class Mark(NamedTuple):
    """A finding's times. A moment is a period without length."""

    number: int
    finding: Finding
    periods: Sequence[Period]
    is_throughout: bool  # it has no time of its own, but holds for all the steps or all the run


def marks_of(findings: Sequence[Finding], account: Account) -> Iterator[Mark]:
    for number, finding in enumerate(findings, 1):
        ranks = (rank for rank in account.ranks if rank.number == finding.rank)
        rank = next(ranks, account.lead)
        if periods := _of_gpu(finding, account) or (rank and _of_rank(finding, rank, account)):
            yield Mark(number, finding, periods, is_throughout=False)
        elif whole := _whole(finding, rank, account):
            yield Mark(number, finding, [whole], is_throughout=True)


def _of_gpu(finding: Finding, account: Account) -> list[Period]:
    for gpu in (gpu for gpu in account.gpus if gpu.name == finding.gpu):
        if finding.kind in ("gpu_fault", "crash"):
            return [Period(each.wall_time, each.wall_time) for each in gpu.incidents.values()]
        if finding.kind == "idle_allocation" and (idling := gpu.longest_idling).span_s:
            return [Period(idling.began, idling.began + idling.span_s)]
    return []


def _of_rank(finding: Finding, rank: Rank, account: Account) -> list[Period]:
    figures, end = finding.figures, rank.period.until
    if finding.kind == "hang" and (found := hang_of(account.ranks)):
        return [Period(found.at - found.hang.lasted_s, found.at)]
    has_failed = rank.ending is not None and rank.ending.error is not None
    if finding.kind == "crash" or (has_failed and figures.get("out_of_memory_errors") == 1):
        return [Period(end, end)]
    if finding.cause == "start_up":
        return [Period(rank.period.since, rank.steps.began or end)]
    if finding.kind == "outside_steps" and rank.steps.steady.count:
        return [*gaps_of(rank).values(), Period(min(rank.steps.steady.ended, end), end)]
    if finding.kind == "slowdown":
        first, last = figures["from_step"] or 0, figures["until_step"]
        slow = [
            b for b in batches_of(rank) if b.last >= first and (last is None or b.first <= last)
        ]
        return [Period(_start_of(first, slow[0]), slow[-1].ended)] if slow else []
    if finding.kind == "stall" and rank.profile:
        usual_ms = rank.profile.step.times.percentile(50) or 0.0
        least_ms = usual_ms + (figures.get("pause_ms") or 0.0) / 2
        steady = batches_of(rank)[len(rank.steps.warm_up) :]
        return [Period(b.ended, b.ended) for b in steady if b.slowest_ms >= least_ms]
    return []


def _start_of(step: float, batch: StepBatch) -> float:
    steps_left = min(batch.last + 1 - step, batch.count)
    return batch.ended - steps_left / batch.count * batch.step.host_ms / 1e3


def _whole(finding: Finding, rank: Rank | None, account: Account) -> Period | None:
    if rank is None:
        gpus = (gpu for gpu in account.gpus if finding.gpu in (None, gpu.name))
        return next((gpu.period for gpu in gpus if gpu.period.length_s), None)
    if batches := batches_of(rank):
        return Period(batches[0].began, batches[-1].ended)
    return rank.period

"""A running job's state and figures, from the last that each of its ranks has logged."""

import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from gpumond.logs.live.ranks import LoggedRank
from gpumond.model.health import hang_words
from gpumond.model.health.hangs import RankState, find_hang
from gpumond.model.health.job_status import JobStatus, RankStatus
from gpumond.model.health.lags import find_lag
from gpumond.model.printing.text import printable

_SILENT_FROM_S = 20.0
_RATES_KEPT = 4
_LONGEST_NAME = 120
_LONGEST_NOTE = 500


def summarise(ranks: Sequence[LoggedRank], directory: str, user: str, now: float) -> JobStatus:
    living = [rank.state for rank in ranks if not rank.state.has_ended]
    paces = [state.heartbeat.pace for state in living if state.heartbeat.pace]
    rates: Counter[str] = Counter()
    for pace in paces:
        rates.update(dict(pace.per_second))
    steps = (rank.state.heartbeat.step for rank in ranks)
    job = JobStatus(
        name=printable(ranks[0].writer.job)[:_LONGEST_NAME] or "unnamed",
        user=user,
        directory=directory,
        began=min(rank.origin.process_began for rank in ranks),
        state="running",
        world_size=max(len(ranks), *(rank.writer.world_size for rank in ranks)),
        step=max((step for step in steps if step is not None), default=None),
        step_ms=_median(pace.step_ms for pace in paces),
        data_ms=_median(pace.data_ms for pace in paces),
        per_second=dict(list(rates.items())[:_RATES_KEPT]),
        quiet_s=min(_quiet_s(state, now) for state in living),
        ranks=[_rank_status(rank, now) for rank in ranks],
    )
    job = _judged(job, ranks, now)
    return replace(job, note=job.note and printable(job.note)[:_LONGEST_NOTE])


def _judged(job: JobStatus, ranks: Sequence[LoggedRank], now: float) -> JobStatus:
    running = [rank.state for rank in ranks if rank.is_running(now)]
    if all(state.process == "stopped" for state in running):
        return replace(job, state="suspended")
    if hang := find_hang([rank.state for rank in ranks], job.world_size, now):
        return replace(
            job,
            state="waiting" if hang.cause == "missing_rank" else "hung",
            quiet_s=max(job.quiet_s, round(hang.lasted_s, 1)),
            rank=hang.rank,
            cause=hang.cause,
            note=f"{hang_words.headline(hang, is_alone=job.world_size == 1)}.",
        )
    if all(now - state.heard_at > _SILENT_FROM_S for state in running):
        return replace(job, state="silent")
    if all(state.stand.is_idle for state in running):
        return replace(job, state="idle")
    if lag := find_lag([rank.state for rank in ranks if not rank.state.has_ended]):
        return replace(job, rank=lag.rank, note=lag.sentence)
    return job


def _rank_status(rank: LoggedRank, now: float) -> RankStatus:
    writer, heartbeat = rank.writer, rank.state.heartbeat
    return RankStatus(
        rank=writer.rank,
        step=heartbeat.step,
        region=heartbeat.region,
        host=writer.host,
        pid=writer.pid,
        gpu_uuid=writer.gpu_uuid,
        step_ms=heartbeat.pace.step_ms if heartbeat.pace else None,
        data_ms=heartbeat.pace.data_ms if heartbeat.pace else None,
        quiet_s=_quiet_s(rank.state, now),
        ended=rank.state.has_ended,
    )


def _quiet_s(state: RankState, now: float) -> float:
    return round(max(now - state.heard_at, 0.0) + max(state.heartbeat.quiet_s, 0.0), 1)


def _median(figures: Iterable[float | None]) -> float | None:
    known = [figure for figure in figures if figure is not None]
    return statistics.median(known) if known else None

"""The hang that a job is in or died of, or else the longest that it came back from."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from gpumond.logs.layout import host_name
from gpumond.logs.live.processes import process_state
from gpumond.model.health.hangs import Hang, RankState, find_hang
from gpumond.report.analyse.ranks import Rank

_PAUSES_TRIED = 32


@dataclass(frozen=True)
class JobHang:
    hang: Hang
    at: float  # when it was last seen
    has_ended: bool


def hang_of(ranks: Sequence[Rank]) -> JobHang | None:
    if not any(rank.vitals.has_heartbeats for rank in ranks):
        return None
    world_size = max(file.header.world_size or 1 for r in ranks for file in r.process.files)
    states = _with_processes(ranks, [rank.vitals.state for rank in ranks], None)
    now = 0.0 if any(rank.is_cut for rank in ranks) else time.time()
    if hang := find_hang(states, world_size, now):
        return JobHang(hang, max(each.heard_at for each in [*hang.suspects, *hang.others]), False)
    for at in _times_of_longest_pauses(ranks):
        states = _with_processes(ranks, [rank.vitals.state_at(at) for rank in ranks], at)
        # Ranks whose logs are elsewhere may have been at work.
        if (hang := find_hang(states, world_size)) and hang.cause != "missing_rank":
            return JobHang(hang, at, True)
    return None


def _times_of_longest_pauses(ranks: Sequence[Rank]) -> list[float]:
    states = [pause.state for rank in ranks for pause in rank.vitals.pauses]
    hung = [state for state in states if state.heartbeat.is_overdue and not state.stand.is_idle]
    hung.sort(key=lambda state: -state.heartbeat.quiet_s)
    by_second = {round(state.heard_at): state.heard_at for state in hung}
    return list(by_second.values())[:_PAUSES_TRIED]


def _with_processes(
    ranks: Sequence[Rank], states: Sequence[RankState], at: float | None
) -> list[RankState]:
    """As another rank of its host saw each during the hang, or else as this host sees it now."""
    seen = {
        (rank.process.host, pid): state
        for rank in ranks
        for pid, state in rank.vitals.seen_by_it(at).items()
    }
    found, here = [], host_name()
    for rank, state in zip(ranks, states, strict=True):
        process, pid = rank.process, rank.process.pid or 0
        known = seen.get((process.host, pid))
        if known is None and at is None and process.host == here and not state.has_ended:
            known = process_state(pid, process.launch.process_began)
        found.append(replace(state, process=known))
    return found

"""Telling from the ranks' latest heartbeats which of them holds a running job back."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

from gpumond.model.health import hang_words
from gpumond.model.health.hangs import RankState
from gpumond.model.printing import units

_DATA_SHARE = 0.1  # of a step, beyond the others' wait
_SLOWER_BY = 1.25
_BEHIND_FROM_STEPS = 3
_SILENT_FROM_S = 15.0


class Lag(NamedTuple):
    rank: int
    sentence: str


def find_lag(ranks: Sequence[RankState]) -> Lag | None:
    """Ranks that meet in collectives take steps of one length, so that length is asked last."""
    if len(ranks) < 2:
        return None
    return _silent(ranks) or _awaited(ranks) or _starved(ranks) or _slower(ranks)


def _silent(ranks: Sequence[RankState]) -> Lag | None:
    first = min(ranks, key=lambda rank: rank.heard_at)
    silent_s = max(rank.heard_at for rank in ranks) - first.heard_at
    if silent_s < _SILENT_FROM_S:
        return None
    lasted = units.duration(silent_s, rough=True)
    return Lag(first.rank, f"Rank {first.rank} has been silent for {lasted}.")


def _awaited(ranks: Sequence[RankState]) -> Lag | None:
    apart = [rank for rank in ranks if not rank.waits_for_others]
    if len(apart) != 1:
        return None
    (rank,) = apart
    place = ""
    if rank.heartbeat.stand:
        place = f", {hang_words.where(rank)}"
    elif rank.heartbeat.region:
        place = f", in '{rank.heartbeat.region}'"
    return Lag(rank.rank, f"The others wait for rank {rank.rank}{place}.")


def _starved(ranks: Sequence[RankState]) -> Lag | None:
    paces = {rank.rank: pace for rank in ranks if (pace := rank.heartbeat.pace)}
    waits = {rank: pace.data_ms for rank, pace in paces.items() if pace.data_ms is not None}
    if len(waits) < 2:
        return None
    rank, own_ms, usual_ms = _largest(waits)
    if own_ms <= max(2 * usual_ms, usual_ms + _DATA_SHARE * paces[rank].step_ms):
        return None
    own, usual = units.millis(own_ms), units.millis(usual_ms)
    return Lag(rank, f"Rank {rank} waits {own} a step for data, and the others {usual}.")


def _slower(ranks: Sequence[RankState]) -> Lag | None:
    times = {rank.rank: pace.step_ms for rank in ranks if (pace := rank.heartbeat.pace)}
    if len(times) < 2:
        return None
    rank, own_ms, usual_ms = _largest(times)
    steps = {each.rank: each.heartbeat.step or 0 for each in ranks}
    behind = statistics.median_low(steps[each] for each in times if each != rank) - steps[rank]
    if own_ms <= _SLOWER_BY * usual_ms or behind < _BEHIND_FROM_STEPS:
        return None
    own, usual = units.millis(own_ms), units.millis(usual_ms)
    return Lag(rank, f"Rank {rank} is {behind:,} steps behind: it takes {own}, the others {usual}.")


def _largest(figures: dict[int, float]) -> tuple[int, float, float]:
    """Its rank, the figure, and the median of the rest."""
    rank = max(figures, key=figures.__getitem__)
    return rank, figures[rank], statistics.median(v for r, v in figures.items() if r != rank)

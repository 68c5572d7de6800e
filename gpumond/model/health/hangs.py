"""Telling from the ranks' latest heartbeats whether a job hangs, and which rank is behind it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from gpumond.model.health.heartbeats import Heartbeat, ProcessState, Stand, beat_interval_s

HangCause = Literal[
    "stuck_loader", "stuck_code", "stuck_gpu", "stuck_collective", "collective_mismatch",
    "left_loop", "ended_rank", "before_first_step", "silent_rank", "missing_rank", "exception",
]  # fmt: skip

_SILENT_AFTER_BEATS = 2.5
_AHEAD_FROM_STEPS = 3  # the host runs ahead of its collectives
_OF_ANY_SIZE = ("all_to_all", "scatter", "send", "recv")  # on each rank


@dataclass(slots=True)
class RankState:
    """The last that is known of a rank. Not frozen, since a report makes one for each entry."""

    rank: int
    heard_at: float  # the Unix time of its last entry
    heartbeat: Heartbeat = Heartbeat()  # noqa: RUF009 - it is frozen
    has_ended: bool = False
    process: ProcessState | None = None  # as the system, or another rank of its host, sees it

    @property
    def stand(self) -> Stand:
        return self.heartbeat.stand or Stand()

    @property
    def waits_for_others(self) -> bool:
        return self.stand.wait in ("collective", "rendezvous")


@dataclass(frozen=True)
class Hang:
    cause: HangCause
    suspects: Sequence[RankState]  # the odd ones out; none if those have no logs
    others: Sequence[RankState]  # that stand still too
    missing: Sequence[int]  # the ranks without logs
    lasted_s: float
    before_steps: bool

    @property
    def rank(self) -> int | None:
        """The one to look at first. None where several stand alike, and no other stands apart."""
        if self.cause == "missing_rank":
            return self.missing[0]
        if self.cause == "stuck_collective" and self.suspects[1:]:
            return None
        return self.suspects[0].rank if self.others or not self.suspects[1:] else None


def find_hang(ranks: Sequence[RankState], world_size: int = 1, now: float = 0.0) -> Hang | None:
    """`now` matters only where all ranks are silent, and their processes are known to live."""
    living = [rank for rank in ranks if not rank.has_ended]
    hung = [rank for rank in living if rank.heartbeat.is_overdue and rank.heartbeat.stand]
    hung = [rank for rank in hung if not rank.stand.is_idle]
    if not hung:
        return _all_silent(living, now)
    limit_s = min(rank.heartbeat.hang_after_s or 0.0 for rank in hung)
    heard_at = max(rank.heard_at for rank in hung)
    still, silent, moving = [], [], []
    for rank in living:
        if rank.heartbeat.stand and rank.heartbeat.quiet_s >= limit_s:
            still.append(rank)
        elif heard_at - rank.heard_at > _longest_silence_s(rank, limit_s):
            silent.append(rank)
        else:
            moving.append(rank)
    missing = sorted(set(range(world_size)) - {rank.rank for rank in ranks})
    if moving:  # the others may be waiting for its evaluation
        still, silent, missing = [rank for rank in hung if _is_left_behind(rank, moving)], [], []
        if not still:
            return None
    ended = [rank for rank in ranks if rank.has_ended]
    cause, suspects = _blame(still, silent, ended, bool(missing))
    before_steps = all(rank.heartbeat.step is None for rank in ranks)
    if before_steps and cause in ("stuck_code", "stuck_collective"):
        cause = "before_first_step"
    blamed = {rank.rank for rank in suspects}
    others = [rank for rank in still if rank.rank not in blamed]
    quiet = [rank for rank in suspects if rank.heartbeat.is_overdue] or hung
    lasted_s = max(rank.heartbeat.quiet_s for rank in quiet)
    return Hang(cause, suspects, others, missing, lasted_s, before_steps)


def place_of(rank: RankState) -> object:
    """It is the same for ranks that stand alike."""
    stand = rank.stand
    if rank.waits_for_others and (pending := stand.collective):
        is_paired = pending.name.startswith(("send", "recv"))  # each pair has numbers of its own
        return pending.group, pending.name[:4] if is_paired else (pending.name, pending.number)
    return stand.wait, stand.location


def by_place(ranks: Sequence[RankState]) -> list[list[RankState]]:
    """The odd ones out come first."""
    groups = defaultdict(list)
    for rank in ranks:
        groups[place_of(rank)].append(rank)
    return sorted(groups.values(), key=_oddness)


def _oddness(group: Sequence[RankState]) -> tuple[int, bool, int]:
    """The smallest group, then one whose collective is an unusual one, then one that is behind."""
    return len(group), not group[0].stand.is_unusual, group[0].heartbeat.step or 0


def _blame(
    still: list[RankState], silent: list[RankState], ended: list[RankState], lacks_logs: bool
) -> tuple[HangCause, Sequence[RankState]]:
    if silent:
        return "silent_rank", sorted(silent, key=lambda rank: rank.heard_at)
    if raised := [rank for rank in still if _has_raised(rank)]:
        return "exception", by_place(raised)[0]
    some_train = any(rank.stand.in_loop for rank in still)
    if apart := [rank for rank in still if not rank.waits_for_others]:
        # A GPU that waits in a collective that is not recorded does not drain either.
        suspects = by_place([rank for rank in apart if rank.stand.wait != "gpu"] or apart)[0]
        stand = suspects[0].stand
        if stand.wait in ("loader", "gpu"):
            return "stuck_loader" if stand.wait == "loader" else "stuck_gpu", suspects
        has_left = some_train and _has_left(suspects[0]) and stand.is_idle
        return "left_loop" if has_left else "stuck_code", suspects
    if ended:
        return "ended_rank", sorted(ended, key=lambda rank: rank.heard_at)
    if some_train and (left := list(filter(_has_left, still))):
        return _left_or_overran(left, [rank for rank in still if not _has_left(rank)])
    groups = by_place(still)
    if whole := next(filter(_has_all_its_ranks, groups), None):  # other groups wait for this one
        return _by_size(whole) or ("stuck_collective", whole)
    if groups[1:]:
        return "collective_mismatch", groups[0]
    if lacks_logs:
        return "missing_rank", []
    return _by_size(still) or ("stuck_collective", still)


def _has_all_its_ranks(group: Sequence[RankState]) -> bool:
    pending = group[0].stand.collective
    return pending is not None and pending.ranks == len(group)


def _has_raised(rank: RankState) -> bool:
    """An error of its own has carried it out of its loop."""
    failure = rank.stand.handling
    return failure is not None and failure.reason is None and _has_left(rank)


def _has_left(rank: RankState) -> bool:
    return not rank.stand.in_loop and rank.heartbeat.step is not None


def _left_or_overran(
    left: list[RankState], training: list[RankState]
) -> tuple[HangCause, Sequence[RankState]]:
    """One rank with a batch more than the rest is the odd one out, though the rest have left."""
    if len(training) < len(left):
        return "collective_mismatch", training
    return "left_loop", left


def _by_size(still: list[RankState]) -> tuple[HangCause, Sequence[RankState]] | None:
    """All are in the same collective. Its tensors may differ."""
    groups = defaultdict(list)
    for rank in still:
        pending = rank.stand.collective
        must_agree = pending and not pending.name.startswith(_OF_ANY_SIZE)
        groups[pending.elements if pending and must_agree else None].append(rank)
    if len(groups) == 1:
        return None
    return "collective_mismatch", min(groups.values(), key=_oddness)


def _longest_silence_s(rank: RankState, limit_s: float) -> float:
    return _SILENT_AFTER_BEATS * beat_interval_s(rank.heartbeat.hang_after_s or limit_s)


def _is_left_behind(rank: RankState, moving: Sequence[RankState]) -> bool:
    """Whether it hangs by itself, while ranks that do not need it go on."""
    if rank.waits_for_others:
        return False
    ahead = max(other.heartbeat.step or 0 for other in moving) - (rank.heartbeat.step or 0)
    return rank.stand.wait == "loader" or ahead >= _AHEAD_FROM_STEPS


def _all_silent(living: Sequence[RankState], now: float) -> Hang | None:
    """A job that is suspended is silent too, and so is one that was killed."""
    if not living or any(rank.process != "alive" for rank in living):
        return None
    lasted_s = now - max(rank.heard_at for rank in living)
    limits = [rank.heartbeat.hang_after_s for rank in living]
    if not all(limit_s and lasted_s >= limit_s for limit_s in limits):
        return None
    before_steps = all(rank.heartbeat.step is None for rank in living)
    return Hang("silent_rank", living, [], [], lasted_s, before_steps)

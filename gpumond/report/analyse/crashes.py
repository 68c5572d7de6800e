"""Finding a job's first failure among those that it brought about."""

import re
import signal
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from gpumond.model.health.heartbeats import LONGEST_BEAT_S
from gpumond.report.analyse.ranks import Rank

Manner = Literal["raised", "exited", "vanished", "finished", "never_came"]

_SENT_TO_STOP = (signal.SIGTERM, signal.SIGINT, 1)  # the last is SIGHUP, which Windows lacks
_SIGABRT = 6
_INTERRUPT = "KeyboardInterrupt"
_OF_SHELLS = 128  # added to a signal's number
_HIGHEST_SIGNAL = 31


@dataclass(frozen=True)
class Crash:
    rank: Rank
    manner: Manner
    victims: Sequence[Rank]  # that failed in a collective afterwards
    status: int | None = None  # or the signal, negated
    rivals: Sequence[Rank] = ()  # that vanished at the same time, as far as the logs tell

    @property
    def is_its_own(self) -> bool:
        """Whether the rank is known to have failed by itself, and not through another."""
        if failure := self.rank.vitals.failure:
            return failure.reason is None
        return self.status is not None and -self.status not in _SENT_TO_STOP


class EarlyDeath(NamedTuple):
    """Of a rank that was killed before it had a log."""

    rank: int
    signal: int
    oom_kill_ago_s: float | None


def early_death(ranks: Sequence[Rank]) -> EarlyDeath | None:
    """Its launcher tells of it beside a rank that has a log. One that raises always begins one."""
    logged = {rank.number for rank in ranks}
    for seen in filter(None, (rank.exit for rank in ranks)):
        for number, status in seen.by_rank.items():
            if number not in logged and status < 0 and -status not in _SENT_TO_STOP:
                return EarlyDeath(number, -status, seen.oom_kill_ago_s)
    return None


def in_order_of_failing(ranks: Sequence[Rank]) -> list[Rank]:
    """Those that logged an error. One that failed in a collective is another's victim."""

    def place(rank: Rank) -> tuple[bool, float]:
        failure = rank.vitals.failure
        return bool(failure and failure.reason), rank.vitals.failed_at

    failed = [rank for rank in ranks if rank.vitals.failure or (rank.ending and rank.ending.error)]
    return sorted(failed, key=place)


def crash_of(ranks: Sequence[Rank], command_error: str | None) -> Crash | None:
    """None for a job that was told to stop."""
    failed = [rank for rank in in_order_of_failing(ranks) if rank.vitals.failure]
    victims = [rank for rank in failed if rank.vitals.failure and rank.vitals.failure.reason]
    errors = {rank: rank.vitals.failure.error for rank in failed if rank.vitals.failure}
    for rank in failed:
        if rank not in victims and errors[rank] != _INTERRUPT:
            return Crash(rank, "raised", victims)
    statuses = _statuses(ranks, command_error)
    victims += [rank for rank in statuses if _has_timed_out(rank) and rank not in errors]
    rest = [rank for rank in ranks if rank not in errors and rank not in victims]
    for rank in sorted(rest, key=lambda rank: rank.vitals.state.heard_at):
        if rank in statuses and -statuses[rank] not in _SENT_TO_STOP:
            return Crash(
                rank, "exited" if statuses[rank] > 0 else "vanished", victims, statuses[rank]
            )
    if not victims or _INTERRUPT in errors.values() or _signal_in(command_error) in _SENT_TO_STOP:
        return None
    return _behind(victims, rest, statuses)


def _has_timed_out(rank: Rank) -> bool:
    """NCCL's watchdog raises nothing in Python: it aborts the process."""
    return bool(rank.exit and rank.exit.status == -_SIGABRT) and rank.vitals.state.waits_for_others


def _statuses(ranks: Sequence[Rank], command_error: str | None) -> dict[Rank, int]:
    statuses = {rank: rank.exit.status for rank in ranks if rank.exit and rank.exit.status}
    number = _signal_in(command_error)
    if len(ranks) == 1 and number and not statuses and ranks[0].ending is None:
        return {ranks[0]: -number}
    return statuses


def _signal_in(command_error: str | None) -> int | None:
    found = re.match(r"(signal|status) (\d+)", command_error or "")
    if found is None:
        return None
    number = int(found[2]) - (_OF_SHELLS if found[1] == "status" else 0)
    return number if 0 < number <= _HIGHEST_SIGNAL else None


def _behind(victims: list[Rank], rest: list[Rank], statuses: dict[Rank, int]) -> Crash | None:
    """Only collectives have failed. Some rank was gone by then, or did not come."""
    first = victims[0].vitals
    failed_at = first.failed_at if first.failure else first.state.heard_at
    if finished := [r for r in rest if r.ending and r.vitals.ended_at <= failed_at + 1]:
        return Crash(min(finished, key=lambda rank: rank.vitals.ended_at), "finished", victims)
    unended = sorted((r for r in rest if not r.ending), key=lambda r: r.vitals.state.heard_at)
    if first.failure is None or first.failure.reason == "timeout":
        if late := [rank for rank in unended if not rank.vitals.state.waits_for_others]:
            return Crash(late[0], "never_came", victims)
    elif gone := [r for r in unended if r.vitals.state.heard_at <= failed_at + 1]:
        heard_at = gone[0].vitals.state.heard_at
        rivals = [r for r in gone[1:] if r.vitals.state.heard_at < heard_at + LONGEST_BEAT_S]
        return Crash(gone[0], "vanished", victims, statuses.get(gone[0]), rivals)
    if first.failure is None:
        return Crash(victims[0], "vanished", victims[1:], statuses[victims[0]])
    return Crash(victims[0], "raised", victims[1:])

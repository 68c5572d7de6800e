"""The processes that log to one job's directory, and which of them run together."""

import contextlib
import os
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from gpumond.logs import layout
from gpumond.logs.live.folders import Check, RunFile, open_file
from gpumond.logs.live.processes import process_state
from gpumond.logs.live.tails import (
    Origin,
    Tail,
    Writer,
    read_origin,
    read_pid,
    read_tail,
    read_writer,
)
from gpumond.model.health.hangs import RankState

CLOCK_SLACK_S = 600.0  # a file server's clock is not ours

_GONE_HERE_S = 15.0  # its PID may be of a container that has this host's name
_GONE_ELSEWHERE_S = 90.0  # NFS may show a file's growth a minute late


@dataclass(frozen=True)
class LoggedRank:
    writer: Writer
    origin: Origin
    state: RankState

    def is_running(self, now: float) -> bool:
        state = self.state
        if state.has_ended or state.process == "dead":
            return False
        gone_s = _GONE_HERE_S if self.writer.host == layout.host_name() else _GONE_ELSEWHERE_S
        return state.process is not None or now - state.heard_at < gone_s


def may_still_run(job: int, last: RunFile) -> bool:
    """Most jobs are over, and the file that was written last is enough to tell."""
    is_recent = time.time() - last.modified < CLOCK_SLACK_S
    is_of_this_host = layout.is_event_file(last.name, host=layout.host_name())
    if not is_recent and not is_of_this_host:
        return False
    with contextlib.suppress(OSError), open_file(job, last) as (descriptor, size):
        if is_recent and not _has_long_ended(read_tail(descriptor, size)):
            return True
        pid = read_pid(descriptor) if is_of_this_host else None
        if pid and os.path.exists(f"/proc/{pid}") and (origin := read_origin(descriptor)):
            return process_state(pid, origin.process_began) in ("alive", "stopped")
    return False


def _has_long_ended(tail: Tail | None) -> bool:
    return tail is not None and tail.has_ended and time.time() - tail.heard_at > _GONE_ELSEWHERE_S


def read_ranks(job: int, files: Sequence[RunFile], check: Check) -> list[LoggedRank]:
    """Nothing if all have ended. A process has a run for each GPU, and new ones for each part."""
    tails = {}
    for file in files:
        check()
        with contextlib.suppress(OSError), open_file(job, file) as (descriptor, size):
            tail = read_tail(descriptor, size)
            if tail and tail.heard_at <= file.modified + CLOCK_SLACK_S:
                tails[file] = tail
    if all(tail.has_ended for tail in tails.values()):
        return []
    runs = defaultdict(list)
    for file, tail in tails.items():
        check()
        with contextlib.suppress(OSError), open_file(job, file) as (descriptor, _):
            if (writer := read_writer(descriptor)) and (origin := read_origin(descriptor)):
                runs[writer.host, writer.pid, origin.process_began].append((writer, origin, tail))
    return [_rank_of(*max(found, key=_recency)) for found in runs.values()]


def _recency(run: tuple[Writer, Origin, Tail]) -> tuple[int, bool, bool, float]:
    _, origin, tail = run
    return origin.part, not tail.has_ended, tail.has_beaten, tail.heard_at


def _rank_of(writer: Writer, origin: Origin, tail: Tail) -> LoggedRank:
    process = None
    if writer.host == layout.host_name():
        process = process_state(writer.pid, origin.process_began)
    state = RankState(writer.rank, tail.heard_at, tail.heartbeat, tail.has_ended, process)
    return LoggedRank(writer, origin, state)


class _Launch:
    """Ranks that run together."""

    def __init__(self, first: LoggedRank) -> None:
        self.ranks = {first.writer.rank: first}
        self.first = first
        self._began = first.origin.process_began
        self._hosts = {first.writer.host: first.origin.launch}

    def takes(self, rank: LoggedRank) -> bool:
        """Hosts may name one launch differently. A restart keeps the name, and begins later."""
        writer, origin = rank.writer, rank.origin
        if writer.rank in self.ranks or rank.state.heard_at < self._began:
            return False
        if writer.host in self._hosts:
            is_of_it = self._hosts[writer.host] == origin.launch
        else:
            is_of_it = writer.world_size == self.first.writer.world_size
        return is_of_it and len({_port(rank), _port(self.first)} - {""}) <= 1

    def add(self, rank: LoggedRank) -> None:
        self.ranks[rank.writer.rank] = rank
        self._began = min(self._began, rank.origin.process_began)
        self._hosts[rank.writer.host] = rank.origin.launch


def _port(rank: LoggedRank) -> str:
    return (rank.origin.rendezvous or "").rpartition(":")[2]


def running_launches(
    ranks: Sequence[LoggedRank], now: float, check: Check
) -> list[list[LoggedRank]]:
    """Each has a rank that runs, and those of its ranks that no longer do."""
    launches: list[_Launch] = []
    for rank in sorted(ranks, key=lambda r: (not r.is_running(now), -r.origin.process_began)):
        check()
        if launch := next((each for each in launches if each.takes(rank)), None):
            launch.add(rank)
        elif rank.is_running(now):
            launches.append(_Launch(rank))
    return [[launch.ranks[number] for number in sorted(launch.ranks)] for launch in launches]

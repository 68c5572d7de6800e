"""How processes ended, as their launchers saw it."""

import weakref
from collections.abc import Mapping
from typing import NamedTuple

from gpumond.logs.launchers import ROLE
from gpumond.model.health.heartbeats import Exits
from gpumond.report.period import Period
from gpumond.report.read.jobs import JobProcess
from gpumond.report.read.records import LogReader


class Exit(NamedTuple):
    status: int  # or the signal, negated
    seen_at: float
    oom_kill_ago_s: float | None
    by_rank: Mapping[int, int]  # all the statuses that the launcher saw then


_ByProcess = dict[tuple[str, int | None], list[Exit]]

_LAUNCHER_ENDS_WITHIN_S = 600.0
_read: "weakref.WeakKeyDictionary[LogReader, _ByProcess]" = weakref.WeakKeyDictionary()


def exit_of(reader: LogReader, process: JobProcess) -> Exit | None:
    """A PID may have been another process's, before or since."""
    if reader not in _read:
        _read[reader] = _all_exits(reader)
    since, until = process.period.since, process.period.until + _LAUNCHER_ENDS_WITHIN_S
    known = (
        each for pid in (process.pid, None) for each in _read[reader].get((process.host, pid), ())
    )
    return next((each for each in known if since <= each.seen_at <= until), None)


def _all_exits(reader: LogReader) -> _ByProcess:
    found: _ByProcess = {}
    for file, entry, _, values in reader.read(reader.job_files(ROLE), Period(), of_job=True):
        for exits in (value for value in values if isinstance(value, Exits)):
            by_rank = dict(zip(exits.ranks, (status for _, status in exits.statuses), strict=False))
            for pid, status in exits.statuses or [(None, 0)]:  # it saw only the OOM killer
                seen = Exit(status, entry.wall_time, exits.oom_kill_ago_s, by_rank)
                found.setdefault((file.header.host, pid), []).append(seen)
    return found

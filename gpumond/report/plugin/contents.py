"""What the tab offers to choose from, and the report on each choice."""

import dataclasses
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from gpumond.model.errors import GpumondError
from gpumond.model.printing import units
from gpumond.model.printing.text import counted, printable
from gpumond.report.analyse.job_figures import SILENT_AFTER_S
from gpumond.report.build import Request, build_report
from gpumond.report.period import Period
from gpumond.report.read.index import LogFile, LogIndex
from gpumond.report.read.jobs import Job, find_jobs
from gpumond.report.read.sources import sources_within
from gpumond.report.views import charts, page
from gpumond.report.views.sections import report_document

LATEST = "latest"

_RECENT_GPUS, _ALL_GPUS, _JOB = "gpus", "all gpus", "job "
_RECENT_S = 86_400.0
_SETTLED_AFTER_S = 4 * SILENT_AFTER_S


def choices(logdirs: Sequence[Path]) -> list[dict[str, Any]]:
    """The first is the default. `size` tells the tab when there is more to read."""
    index = LogIndex(logdirs)
    jobs = [job for job in reversed(find_jobs(index)) if job.ranks]
    commands, found = index.job_files("command"), []
    if jobs or commands:
        found.append(_choice(LATEST, "The latest run", commands, *map(_files, jobs)))
    found += [_choice(_JOB + printable(job.name), _title(job), _files(job)) for job in jobs]
    if gpus := _gpu_files(index):
        if min(file.period.since for file in gpus) < _recent(gpus).since:
            found.append(_choice(_RECENT_GPUS, "The GPUs, in their last 24 hours", gpus))
        found.append(_choice(_ALL_GPUS, "The GPUs", gpus))
    if not found:
        raise index.nothing_error()
    return found


def report(logdirs: Sequence[Path], choice: str) -> dict[str, Any]:
    """While `is_live`, it may change though nothing more is logged: silence becomes a hang."""
    with sources_within(logdirs):
        result, account = build_report(_request(logdirs, choice), for_charts=True)
    figure = charts.figure(result, account)
    document = report_document(dataclasses.replace(result, other_jobs=[]))  # the list has them
    watched = result.job or result.usage
    is_live = watched is not None and time.time() - watched.ended < _SETTLED_AFTER_S
    subject = result.job.name if result.job else choice
    html = page.body(document, figure)
    return {"subject": subject, "html": html, "figure": figure, "is_live": is_live}


def _request(logdirs: Sequence[Path], choice: str) -> Request:
    if choice == LATEST:
        return Request(logdirs)
    if choice == _ALL_GPUS:
        return Request(logdirs, by="gpu")
    index = LogIndex(logdirs)
    if choice == _RECENT_GPUS:
        return Request(logdirs, period=_recent(_gpu_files(index)), by="gpu")
    for job in find_jobs(index):
        if choice == _JOB + printable(job.name):
            return Request(logdirs, run=job.name)
    raise GpumondError("That job is no longer in the log directory. Choose another.")


def _choice(key: str, title: str, *files: Iterable[LogFile]) -> dict[str, Any]:
    return {"key": key, "title": title, "size": sum(file.size for some in files for file in some)}


def _title(job: Job) -> str:
    ranks = f", {counted(len(job.ranks), 'rank')}" if len(job.ranks) > 1 else ""
    title = f"{printable(job.name)} ({units.clock(job.period.since)}{ranks})"
    return f"● running: {title}" if _is_running(job) else title


def _is_running(job: Job) -> bool:
    last = (max(rank.files, key=lambda file: file.period.until) for rank in job.ranks.values())
    return any(not f.has_ended and abs(time.time() - f.period.until) < SILENT_AFTER_S for f in last)


def _files(job: Job) -> list[LogFile]:
    return [file for process in job.processes for file in process.files]


def _gpu_files(index: LogIndex) -> list[LogFile]:
    return [file for file in index.daemon_files(Period()) if file.header.role == "gpu"]


def _recent(files: Sequence[LogFile]) -> Period:
    return Period(since=max((file.period.until for file in files), default=0.0) - _RECENT_S)

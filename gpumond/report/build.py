"""Making a report: choosing what it is of, and putting its parts together."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gpumond.model import units
from gpumond.model.errors import GpumondError
from gpumond.model.text import counted
from gpumond.report import findings
from gpumond.report.figures import (
    Account,
    GpuFigures,
    IncidentFigures,
    JobFigures,
    JobListing,
    Report,
    Usage,
)
from gpumond.report.findings.finding import Finding
from gpumond.report.gaps import not_measured
from gpumond.report.job_figures import CUT_OFF, FAILED, SILENT_AFTER_S, job_figures
from gpumond.report.load.case import Case, load_job, load_usage
from gpumond.report.load.commands import command_error
from gpumond.report.load.hardware import THROTTLED, Hardware
from gpumond.report.load.jobs import Job, choose_job, find_jobs
from gpumond.report.load.reading import Progress, Reader
from gpumond.report.load.shelf import Shelf
from gpumond.report.load.usage import SHARING_RULE, By, Use
from gpumond.report.period import Period

_UNTIMED_SHARE = 0.3


@dataclass(frozen=True)
class Request:
    directories: Sequence[Path]
    run: str | None = None
    period: Period = Period()  # noqa: RUF009 - a tuple
    by: By | None = None
    is_over: bool = False  # the caller knows that no job here is running
    command_error: str | None = None  # and how it failed, which a full disk does not log


def build_report(
    request: Request, progress: Progress | None = None, *, traced: bool = False
) -> tuple[Report, Case]:
    """With `traced`, the case has what charts need."""
    shelf, period = Shelf(request.directories), request.period
    reader = Reader(shelf.skips, progress)
    all_jobs = [job for job in find_jobs(shelf) if job.ranks]
    jobs = [job for job in all_jobs if job.period.meets(period)]
    job = next(reversed(jobs), None)
    if request.run is not None:
        job = choose_job(jobs or all_jobs, request.run)
        if not job.period.meets(period):
            raise _nothing_error(shelf, request)
    if job and request.by is None:
        error = request.command_error or command_error(shelf, reader, job, all_jobs, period)
        case = load_job(shelf, reader, job, period, error, traced=traced)
    else:
        period = period.within(job.period) if job and request.run is not None else period
        case = load_usage(shelf, reader, jobs, period, request.by or "gpu", traced=traced)
        case.command_error = request.command_error
        if not case.gpus:
            raise _nothing_error(shelf, request)
    figures = job_figures(case, case.lead, is_over=request.is_over) if case.lead else None
    usage, found = _usage(case), findings.find(case)
    report = Report(
        verdict=_verdict(found, figures, case),
        findings=found,
        job=figures,
        usage=usage,
        gpus=[_gpu_figures(gpu) for gpu in case.gpus],
        other_jobs=[_listing(other) for other in reversed(jobs) if other is not case.job],
        not_measured=not_measured(case, reader.dropped),
        skipped=shelf.skips.notes(),
    )
    return report, case


def _nothing_error(shelf: Shelf, request: Request) -> GpumondError:
    where = units.listed(request.directories)
    if request.period != Period():
        return GpumondError(f"{where} holds nothing of that time. Widen --since and --until.")
    if request.by:
        return GpumondError(f"--by needs a daemon's logs, and {where} holds none. Leave it out.")
    return shelf.nothing_error()


def _verdict(found: Sequence[Finding], job: JobFigures | None, case: Case) -> str:
    mishap = _mishap(job, case)
    nothing = "Nothing" if mishap else "Healthy: nothing"
    if found:
        more = f" ({counted(len(found) - 1, 'more finding')})" if found[1:] else ""
        verdict = f"{found[0].title}. Cost: {found[0].cost.text}.{more}"
    elif job and job.steps:
        pace = f"{counted(job.steps.count, 'step')} of {units.millis(job.steps.mean_ms)}"
        verdict = f"{nothing} was found to slow its {pace}."
        if (wall := job.wall).untimed_s > _UNTIMED_SHARE * wall.total_s:
            verdict += f" But {units.percent(wall.untimed_s / wall.total_s)} of the run is untimed."
    elif job:
        verdict = "Nothing wrong was found, but no training step was timed."
    else:
        verdict = f"{nothing} wrong was found on {counted(len(case.gpus), 'GPU')}."
    is_replay = any(gpu.header.source == "replay" for gpu in case.gpus)
    return " ".join(filter(None, ["REPLAY of a recording:" * is_replay, mishap, verdict]))


def _mishap(job: JobFigures | None, case: Case) -> str:
    if job and (failed := [rank.rank for rank in job.ranks if rank.state == FAILED]):
        return f"{f'Rank {failed[0]}' if job.ranks[1:] else 'The run'} ended with {job.error}."
    if case.command_error:
        return f"The command ended with {case.command_error}."
    if job and job.state == CUT_OFF:
        silent_s = max(rank.period.until - rank.process.period.until for rank in case.ranks)
        if silent_s >= SILENT_AFTER_S:
            return (
                f"The run stayed on its GPU for {units.duration(silent_s)} after its last region."
            )
        return "The run was killed, or hangs."
    return ""


def _listing(job: Job) -> JobListing:
    return JobListing(job.name, *job.period, len(job.ranks))


def _gpu_figures(gpu: Hardware) -> GpuFigures:
    header, focus, peaks = gpu.header, gpu.focus, gpu.peaks
    memories = [peaks[tag] for tag in ("memory_used", "memory_used/peak") if tag in peaks]
    return GpuFigures(
        label=gpu.name,
        host=header.host,
        index=header.gpu_index,
        uuid=header.gpu_uuid,
        name=header.gpu_name,
        source=header.source,
        ranks=gpu.ranks,
        watched_s=gpu.whole.span_s,
        down_s=gpu.down_s,
        during="training" if focus is gpu.training else "all",
        utilization=focus.mean("utilization"),
        sm_activity=focus.mean("utilization/sm"),
        tensor_activity=focus.mean("utilization/tensor"),
        watts=focus.mean("power/watts"),
        throttled_percent={cause: focus.mean(tag) for cause, tag in THROTTLED.items()},
        peak_memory_mib=max(memories, default=None),
        total_memory_mib=peaks.get("memory/total_mib"),
        peak_celsius=peaks.get("temperature/celsius"),
        energy_joules=gpu.whole.integral("power/watts"),
        incidents=[
            IncidentFigures(each.kind, each.code, each.count, each.wall_time, each.message)
            for each in gpu.incidents.values()
        ],
    )


def _usage(case: Case) -> Usage | None:
    periods = [gpu.period for gpu in case.gpus if gpu.whole.span_s]
    if case.by is None or not periods:
        return None
    total, accounts = Use(), list(case.accounts.items())
    for _, use in accounts:
        total.add(use)
    if case.by != "gpu":
        accounts.sort(key=lambda account: -account[1].span_s)
    return Usage(
        by=case.by,
        began=min(period.since for period in periods),
        ended=max(period.until for period in periods),
        rule=SHARING_RULE,
        accounts=[_account(name, use) for name, use in accounts],
        total=_account("total", total),
    )


def _account(name: str, use: Use) -> Account:
    busy, idle = (None if s is None else s / 3600 for s in (use.busy_s, use.idle_s))
    kwh = None if use.joules is None else use.joules / 3.6e6
    return Account(name, busy, idle, use.unknown_s / 3600, kwh)

"""The report's entry points. Each chooses what to read, and takes it through the stages."""

import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from gpumond.model.errors import GpumondError, SettingError
from gpumond.model.printing import units
from gpumond.model.printing.text import counted
from gpumond.report.analyse.account import Account
from gpumond.report.analyse.capture.summary import summarize_trace
from gpumond.report.analyse.gpu_figures import gpu_figures, usage_figures
from gpumond.report.analyse.job_figures import job_figures
from gpumond.report.analyse.joining import read_job, read_usage
from gpumond.report.analyse.usage import By
from gpumond.report.findings.capture.kernels import (
    captures_not_made,
    idle_gpu,
    kernel_hints,
    not_in_captures,
    slow_kernels,
    verdict_without_findings,
)
from gpumond.report.findings.comparison import ComparedRun, compared_run
from gpumond.report.findings.gaps import not_measured
from gpumond.report.findings.ranking import ranked
from gpumond.report.findings.report import REPORT_VERSION, JobListing, Report
from gpumond.report.findings.rules import RULES
from gpumond.report.findings.verdict import verdict_of
from gpumond.report.period import Period
from gpumond.report.read.commands import command_error, command_without_job, is_all_logged
from gpumond.report.read.jobs import Job, choose_job, find_jobs
from gpumond.report.read.latest import latest_job
from gpumond.report.read.records import Decoded, LogReader, Progress
from gpumond.report.read.trace_file import is_trace


@dataclass(frozen=True)
class Request:
    directories: Sequence[Path]
    run: str | None = None
    period: Period = Period()  # noqa: RUF009 - a tuple
    by: By | None = None
    is_over: bool = False  # the caller knows that no job here is running
    command_error: str | None = None  # and how it failed, which a full disk does not log


def build_report(
    request: Request, progress: Progress | None = None, *, for_charts: bool = False
) -> tuple[Report, Account]:
    if any(map(_is_trace_file, request.directories)):
        return _report_on_traces(request, progress)
    reader = LogReader(request.directories, progress)
    account = Account(request.by, request.command_error, for_charts)
    jobs = _read_account(account, reader, request)
    figures = job_figures(account, is_over=request.is_over)
    findings = ranked([finding for rule in RULES for finding in rule(account)], account)
    findings = [replace(each, source=account.quote(each.location)) for each in findings]
    others = [other for other in reversed(jobs) if other is not account.job]
    report = Report(
        verdict=verdict_of(findings, figures, account),
        findings=findings,
        job=figures,
        command=account.command,
        usage=usage_figures(_usage_account(account, reader, jobs, request.period)),
        gpus=[gpu_figures(gpu) for gpu in account.gpus],
        other_jobs=[JobListing(other.name, *other.period, len(other.ranks)) for other in others],
        not_measured=[
            *not_measured(account, reader.dropped),
            *not_in_captures(account.captures),
            *captures_not_made(account),
        ],
        skipped=reader.skip_notes(),
        captures=account.captures,
        hints=kernel_hints(account),
    )
    return report, account


def _is_trace_file(path: Path) -> bool:
    """Any other file is refused as not being a directory."""
    return path.is_file() and (path.suffix.lower() in (".json", ".gz") or is_trace(path))


def _report_on_traces(request: Request, progress: Progress | None) -> tuple[Report, Account]:
    for path in request.directories:
        if path.is_dir():
            raise SettingError(f"{path} is a directory. Give either traces or log directories.")
    if request.run is not None or request.by or request.period != Period():
        raise SettingError("--run, --since, --until and --by are for logs, not for a trace.")
    captures = [summarize_trace(path, progress) for path in dict.fromkeys(request.directories)]
    account = Account(captures=captures)
    findings = ranked([*slow_kernels(account), *idle_gpu(account)], account)
    verdict = (
        verdict_of(findings, None, account) if findings else verdict_without_findings(captures)
    )
    report = Report(
        verdict=verdict,
        findings=findings,
        job=None,
        command=None,
        usage=None,
        gpus=[],
        other_jobs=[],
        not_measured=not_in_captures(captures),
        skipped=[
            f"{counted(capture.damaged_events, 'damaged event')} of {capture.trace}"
            for capture in captures
            if capture.damaged_events
        ],
        captures=captures,
        hints=kernel_hints(account),
    )
    return report, account


def _read_account(account: Account, reader: LogReader, request: Request) -> list[Job]:
    """Chooses a job, a command without one, or the usage. Gives all the jobs of the period."""
    all_jobs, period = [job for job in find_jobs(reader) if job.ranks], request.period
    jobs = [job for job in all_jobs if job.period.meets(period)]
    job = latest_job(reader, jobs)
    reader.dropped = 0  # choosing may have read some entries, and those of other jobs
    if request.run is not None:
        job = choose_job(jobs or all_jobs, request.run)
        if not job.period.meets(period):
            raise _nothing_error(reader, request)
    elif request.by is None:
        command = command_without_job(reader, all_jobs, job, period)
        account.is_one_command = command is not None and (
            job is not None or is_all_logged(reader, command)
        )
        if command and (job or command.error):
            account.command, account.command_error = command, command.error
            if job:
                period = period.within(Period(command.began, command.ended or period.until))
            job = None
    if job and request.by is None:
        if request.command_error is None and job.period.until <= period.until:
            account.command_error = command_error(reader, job, all_jobs)
        read_job(account, reader, job, period)
    else:
        if job and request.run is not None:
            period = period.within(job.period)
        read_usage(account, reader, jobs, period)
        if not account.gpus and not account.command:
            raise _nothing_error(reader, request)
    return jobs


def _usage_account(
    account: Account, reader: LogReader, jobs: Sequence[Job], period: Period
) -> Account:
    """A program with no timer of its own has a report on usage too, which programs rely on."""
    if account.job is None or all(rank.source is None for rank in account.ranks):
        return account
    usage, dropped = Account(), reader.dropped
    read_usage(usage, reader, jobs, period.within(account.job.period))
    reader.dropped = dropped  # they have been counted once
    return usage


def read_scalars(request: Request, progress: Progress) -> tuple[Iterator[Decoded], LogReader]:
    """All that `export` writes. If there is nothing, it raises before anything is read."""
    reader, period = LogReader(request.directories, progress), request.period
    of_jobs, watched = reader.job_files(), period
    if request.run is not None:
        job = choose_job(find_jobs(reader), request.run)
        of_jobs = [file for process in job.processes for file in process.files]
        watched = period.within(job.period)
    # A job's own entries all count: a clock that was set back puts some outside its period.
    wanted = [(file, period) for file in of_jobs if file.period.meets(period)]
    wanted += [(file, watched) for file in reader.daemon_files(watched)]
    if not wanted:
        raise _nothing_error(reader, request)
    reader.expect(file for file, _ in wanted)
    wanted.sort(key=lambda each: (each[0].run, each[0].path.name))
    streams = (reader.read([file], when, of_job=False) for file, when in wanted)
    return itertools.chain.from_iterable(streams), reader


def load_compared_run(paths: Sequence[Path], progress: Progress | None = None) -> ComparedRun:
    """From the latest job of some log directories, a trace, or a report saved as JSON."""
    if not paths[0].is_file() or is_trace(paths[0]):
        return compared_run(build_report(Request(paths), progress)[0].as_dict(), paths)
    try:
        report = json.loads(paths[0].read_bytes())
        if report["version"] > REPORT_VERSION:
            raise GpumondError(f"{paths[0]} is a report of a later version. Upgrade gpumond.")
        return compared_run(report, paths)
    except OSError as error:
        raise GpumondError(f"Cannot read {paths[0]}: {error.strerror}.") from None
    except (ValueError, LookupError, TypeError, AttributeError):
        advice = "Give a log directory, a trace, or what `gpumond report --json` printed"
        raise GpumondError(f"{paths[0]} is not a report. {advice}.") from None


def _nothing_error(reader: LogReader, request: Request) -> GpumondError:
    where = units.listed(request.directories)
    if request.period != Period():
        return GpumondError(f"{where} holds nothing of that time. Widen --since and --until.")
    if request.by:
        return GpumondError(f"--by needs a daemon's logs, and {where} holds none. Leave it out.")
    return reader.nothing_error()

"""Making a Request of what a user gave: directories, a job, and times or steps."""

import os
from collections.abc import Sequence
from dataclasses import replace

from gpumond.logs.layout import DEFAULT_LOGDIR, matching_logdirs
from gpumond.model.errors import GpumondError, SettingError
from gpumond.report.analyse.usage import By
from gpumond.report.build import Request
from gpumond.report.period import StepRange, parse_period, parse_steps
from gpumond.report.read.jobs import choose_job, find_jobs
from gpumond.report.read.latest import latest_job
from gpumond.report.read.records import LogReader
from gpumond.report.read.steps import period_of_steps


def request_for(
    directories: Sequence[str],
    run: str | None = None,
    since: str | None = None,
    until: str | None = None,
    by: By | None = None,
) -> Request:
    typed = directories or [os.environ.get("GPUMOND_LOGDIR") or DEFAULT_LOGDIR]
    paths = [path for text in typed for path in matching_logdirs(text)]
    request = Request(paths, run, parse_period(since, until), by)
    steps = parse_steps(since, until)
    return request if steps == StepRange() else _cut_to_steps(request, steps)


def _cut_to_steps(request: Request, steps: StepRange) -> Request:
    """Steps are those of one job, so the job is chosen first, and named from then on."""
    if any(path.is_file() for path in request.directories):
        raise SettingError("--since and --until are for log directories, not for a file.")
    reader = LogReader(request.directories, None)
    jobs = [job for job in find_jobs(reader) if job.ranks and job.period.meets(request.period)]
    job = latest_job(reader, jobs) if request.run is None else choose_job(jobs, request.run)
    if job is None:
        raise GpumondError(
            "--since and --until take a number for a step, but there is no job to have steps. "
            "Give a time with its unit, such as 2h."
        )
    period = request.period.within(period_of_steps(reader, job, steps))
    return replace(request, run=job.name, period=period)

"""Whether the command that `gpumond run` ran a job in has failed."""

from collections.abc import Sequence
from pathlib import Path

from gpumond.logs import job_records
from gpumond.model.points import Ending
from gpumond.report.load.jobs import Job
from gpumond.report.load.reading import Reader
from gpumond.report.load.shelf import Shelf
from gpumond.report.period import Period


def command_error(
    shelf: Shelf, reader: Reader, job: Job, jobs: Sequence[Job], period: Period
) -> str | None:
    """Of several jobs in one command, it is the last that answers for its failure."""
    files = [
        file
        for file in shelf.command_files()
        if job.period.since <= file.period.until and job is _last_below(file.path.parents[1], jobs)
    ]
    values = reader.merged(files, period, lambda _: job_records.decode)
    return next((value.error for _, _, value in values if isinstance(value, Ending)), None)


def _last_below(directory: Path, jobs: Sequence[Job]) -> Job | None:
    below = (
        job
        for job in jobs
        if any(process.files[0].path.is_relative_to(directory) for process in job.processes)
    )
    return max(below, key=lambda job: job.period.until, default=None)

"""Which job a report is about when none is named."""

from collections.abc import Sequence

from gpumond.model.points import Ending, Point
from gpumond.report.period import Period
from gpumond.report.read.jobs import Job
from gpumond.report.read.records import LogReader


def latest_job(reader: LogReader, jobs: Sequence[Job]) -> Job | None:
    """The last to begin, unless that only helped another, as a child that saves checkpoints."""
    if not jobs:
        return None
    *earlier, last = jobs
    beside = [job for job in reversed(earlier) if job.ran_beside(last)]
    if not beside:
        return last
    return next((job for job in [last, *beside] if _trained_or_failed(reader, job)), last)


def _trained_or_failed(reader: LogReader, job: Job) -> bool:
    files = [file for rank in job.ranks.values() for file in rank.files]
    for entry in reader.read(files, Period(), of_job=True):
        for value in entry.values:
            if isinstance(value, Point) and value.steps:
                return True
            if isinstance(value, Ending) and value.error:
                return True
    return False

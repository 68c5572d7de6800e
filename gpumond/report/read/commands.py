"""Whether the command that `gpumond run` ran a job in has failed."""

from collections.abc import Sequence

from gpumond.model.points import Ending
from gpumond.report.period import Period
from gpumond.report.read.index import LogFile
from gpumond.report.read.jobs import Job
from gpumond.report.read.records import LogReader


def command_error(reader: LogReader, job: Job, jobs: Sequence[Job], period: Period) -> str | None:
    """If one command ran several jobs, its failure is the last one's."""
    if period.until < job.period.until:
        return None
    files = [file for file in reader.index.command_files() if _is_last_in(file, job, jobs)]
    values = reader.job_values(files, Period())
    return next((value.error for _, value in values if isinstance(value, Ending)), None)


def _is_last_in(command: LogFile, job: Job, jobs: Sequence[Job]) -> bool:
    directory = command.path.resolve().parent.parent

    def is_in_it(job: Job) -> bool:
        paths = (rank.files[0].path.resolve() for rank in job.ranks.values())
        return any(directory in path.parents for path in paths)

    later = (other for other in jobs if other.period.until > job.period.until)
    was_last = is_in_it(job) and not any(map(is_in_it, later))
    return was_last and job.period.since <= command.period.until

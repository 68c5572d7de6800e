"""Whether the command that `gpumond run` ran a job in has failed."""

from collections.abc import Sequence

from gpumond.logs import job_records
from gpumond.model.points import Ending
from gpumond.report.load.jobs import Job
from gpumond.report.load.reading import Reader
from gpumond.report.load.shelf import LogFile, Shelf
from gpumond.report.period import Period


def command_error(
    shelf: Shelf, reader: Reader, job: Job, jobs: Sequence[Job], period: Period
) -> str | None:
    """Of several jobs in one command, it is the last that answers for its failure."""
    if period.until < job.period.until:
        return None
    files = [file for file in shelf.command_files() if _is_last_in(file, job, jobs)]
    values = reader.merged(files, Period(), lambda _: job_records.decode)
    return next((value.error for _, _, value in values if isinstance(value, Ending)), None)


def _is_last_in(command: LogFile, job: Job, jobs: Sequence[Job]) -> bool:
    directory = command.path.resolve().parent.parent

    def is_in_it(job: Job) -> bool:
        paths = (rank.files[0].path.resolve() for rank in job.ranks.values())
        return any(directory in path.parents for path in paths)

    later = (other for other in jobs if other.period.until > job.period.until)
    return (
        job.period.since <= command.period.until and is_in_it(job) and not any(map(is_in_it, later))
    )

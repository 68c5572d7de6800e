"""The commands that `gpumond run` ran: how each ended, and which jobs it held."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gpumond.model.points import Ending
from gpumond.report.period import Period
from gpumond.report.read.index import LogFile
from gpumond.report.read.jobs import Job
from gpumond.report.read.records import LogReader


@dataclass(frozen=True)
class LoggedCommand:
    """One `gpumond run`. The fields are keys of the JSON."""

    name: str
    began: float  # the first release logged only the end, and only of a failure
    ended: float | None  # None if it still runs, or was killed along with gpumond
    error: str | None


def command_error(reader: LogReader, job: Job, jobs: Sequence[Job]) -> str | None:
    """How its `gpumond run` failed. If that ran several jobs, the failure is the last one's."""
    commands = _files_by_directory(reader)
    for directory in commands.keys() & _directories_around([job]):
        later = [other for other in jobs if _came_after(other, job)]
        command = _command(reader, directory, commands[directory])
        was_last = directory not in _directories_around(later)
        if was_last and command.error and job.period.since <= (command.ended or 0.0):
            return command.error
    return None


def command_without_job(
    reader: LogReader, jobs: Sequence[Job], latest: Job | None, period: Period
) -> LoggedCommand | None:
    """The latest command of a period, if it timed nothing and came after the `latest` job.

    One that began before that job's first entry may be another host's part of the same launch.
    """
    commands, with_jobs = _files_by_directory(reader), _directories_around(jobs)
    if latest:
        first_entry = min(each.files[0].period.since for each in latest.processes)
        period = period.within(Period(since=max(first_entry, latest.period.since)))
    without = [_command(reader, path, commands[path]) for path in commands.keys() - with_jobs]
    within = [command for command in without if period.since <= command.began <= period.until]
    return max(within, key=lambda command: command.began, default=None)


def is_all_logged(reader: LogReader, command: LoggedCommand) -> bool:
    """Whether no daemon has logged here but those of this command and of earlier ones."""
    directories = _files_by_directory(reader).keys()
    files = reader.daemon_files(Period())
    return all(directories & set(file.path.resolve().parents) for file in files)


def _came_after(job: Job, other: Job) -> bool:
    """A parent that outlives its child does not, so the command's failure is the child's too."""
    is_later = job.period.since > other.period.since and job.period.until > other.period.until
    return is_later and not job.ran_beside(other)


def _files_by_directory(reader: LogReader) -> dict[Path, list[LogFile]]:
    found = defaultdict(list)
    for file in reader.job_files("command"):
        found[file.path.resolve().parent.parent].append(file)
    return found


def _directories_around(jobs: Sequence[Job]) -> set[Path]:
    paths = (rank.files[0].path.resolve() for job in jobs for rank in job.ranks.values())
    return {directory for path in paths for directory in path.parents}


def _command(reader: LogReader, directory: Path, files: Sequence[LogFile]) -> LoggedCommand:
    began = min(file.period.since for file in files)
    for _, entry, _, values in reader.read(files, Period(), of_job=True):
        if values and isinstance(values[0], Ending):
            return LoggedCommand(directory.name, began, entry.wall_time, values[0].error)
    return LoggedCommand(directory.name, began, None, None)

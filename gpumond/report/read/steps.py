"""The time in which some steps of a job were logged."""

import math
from collections.abc import Iterator

from gpumond.model.errors import GpumondError
from gpumond.model.points import Point, Steps
from gpumond.report.period import Period, StepRange
from gpumond.report.read.jobs import Job
from gpumond.report.read.records import LogReader


def period_of_steps(reader: LogReader, job: Job, wanted: StepRange) -> Period:
    """Steps are logged in batches, and only those that lie wholly in the range are kept.

    It goes by the job's lowest rank, and where the numbers start over, by their first round.
    """
    since, lowest, highest = -math.inf, math.inf, -math.inf
    began = until = None
    for logged_at, steps in _batches(reader, job):
        lowest, highest = min(lowest, steps.first), max(highest, steps.last)
        if wanted.first <= steps.first and steps.last <= wanted.last:
            began = began or steps.began
            # A batch is logged a little after its end, and the period has to hold all their time.
            until = max(logged_at, since + steps.ended - began)
        elif until is not None:
            return Period(since, min(until, math.nextafter(logged_at, -math.inf)))
        else:
            since = math.nextafter(logged_at, math.inf)
    if until is not None:
        return Period(since, until if highest == wanted.last else math.inf)
    if lowest > highest:
        raise GpumondError(f"Job {job.name} has no steps. Give --since and --until as times.")
    if wanted.first > highest or wanted.last < lowest:
        raise GpumondError(
            f"Job {job.name} has steps {lowest:,} to {highest:,}. Choose among those, or give a "
            "time with its unit, such as 2h."
        )
    raise GpumondError(
        "Steps are logged in batches, and none lies wholly in that range. "
        "Widen --since and --until."
    )


def _batches(reader: LogReader, job: Job) -> Iterator[tuple[float, Steps]]:
    for _, entry, _, values in reader.read(job.ranks[min(job.ranks)].files, Period(), of_job=True):
        for value in values:
            if isinstance(value, Point) and value.steps:
                yield entry.wall_time, value.steps

"""Deciding when `job_hung` fires, and when it is resolved."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gpumond.model.alerts import FIRING, JOB_HUNG, RESOLVED
from gpumond.model.health.job_status import JobStatus, LastingHangs
from gpumond.model.samples import Incident

# Anyone can write logs that look hung. These keep them from drowning the GPUs' alerts.
MOST_FOR_A_USER = 8
_MOST_FIRING = 64


@dataclass
class _Firing:
    job: JobStatus
    hung_at_s: float  # when it was last seen to hang


class JobAlerts:
    """It fires without a hold time, since `hang_after` has passed already."""

    def __init__(self, hold_s: float) -> None:
        self._hold_s = hold_s
        self._lasting = LastingHangs()
        self._firing: dict[object, _Firing] = {}

    def review(self, jobs: Sequence[JobStatus], now_s: float, wall_time: float) -> list[Incident]:
        changes = [*self._resolved(jobs, now_s), *self._fired(jobs, now_s)]
        return [
            Incident(kind, None, wall_time, message, alert=JOB_HUNG, job=job.name)
            for kind, job, message in changes
        ]

    def _fired(
        self, jobs: Sequence[JobStatus], now_s: float
    ) -> Iterator[tuple[str, JobStatus, str]]:
        for job in self._lasting.among(jobs):
            if job.state == "hung" and job.key not in self._firing and self._has_room_for(job):
                self._firing[job.key] = _Firing(job, now_s)
                yield FIRING, job, f"Alert: job {job.name} of {job.user} hangs. {job.note}"

    def _resolved(
        self, jobs: Sequence[JobStatus], now_s: float
    ) -> Iterator[tuple[str, JobStatus, str]]:
        """A job that has been suspended, or has fallen silent, has not got over its hang."""
        states = {job.key: job.state for job in jobs}
        for key, firing in list(self._firing.items()):
            job = firing.job
            if states.get(job.key) not in (None, "running", "idle"):
                firing.hung_at_s = now_s
            elif now_s - firing.hung_at_s >= self._hold_s:
                del self._firing[key]
                how = "no longer hangs" if job.key in states else "is gone"
                yield RESOLVED, job, f"Resolved: job {job.name} of {job.user} {how}."

    def _has_room_for(self, job: JobStatus) -> bool:
        """A namesake waits its turn, since the outputs know an alert by its job's name."""
        others = [firing.job for firing in self._firing.values()]
        return (
            len(others) < _MOST_FIRING
            and sum(other.user == job.user for other in others) < MOST_FOR_A_USER
            and all(other.name != job.name for other in others)
        )

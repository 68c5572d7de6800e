"""The present state of a running job: what `gpumond status --json` prints under `jobs`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from gpumond.model.health.hangs import HangCause
from gpumond.model.parsing import from_fields

JobState = Literal["running", "hung", "waiting", "idle", "suspended", "silent"]


@dataclass(frozen=True)
class RankStatus:
    rank: int
    step: int | None
    region: str | None
    host: str
    pid: int
    gpu_uuid: str | None
    step_ms: float | None
    data_ms: float | None
    quiet_s: float  # since its last progress
    ended: bool


@dataclass(frozen=True)
class JobStatus:
    name: str
    user: str  # who owns its directory
    directory: str
    began: float
    state: JobState
    world_size: int = 1
    step: int | None = None
    step_ms: float | None = None
    data_ms: float | None = None
    per_second: Mapping[str, float] = field(default_factory=dict)
    quiet_s: float = 0.0
    rank: int | None = None  # that lags or hangs
    cause: HangCause | None = None
    note: str | None = None  # the hang or the lag, in a sentence
    ranks: Sequence[RankStatus] = field(default_factory=list)

    @property
    def key(self) -> tuple[str, float]:
        """It tells the job from its namesakes, and from its own restarts."""
        return self.directory, self.began

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> "JobStatus":
        return from_fields(cls, data, ranks=[from_fields(RankStatus, r) for r in data["ranks"]])


@dataclass(frozen=True)
class JobListing:
    """What one look at a log directory has found."""

    jobs: Sequence[JobStatus] = field(default_factory=list)
    faults: Sequence[str] = field(default_factory=list)  # why some jobs may be missing
    is_read: bool = True  # false if the look failed, so that nothing is known


class LastingHangs:
    """Picks the hangs that two looks in a row have seen.

    One look can mislead: a job that has just been resumed is silent until its next heartbeat.
    """

    def __init__(self) -> None:
        self._seen: set[object] = set()

    def among(self, jobs: Sequence[JobStatus]) -> list[JobStatus]:
        stuck = {(job.key, job.state, job.rank): job for job in jobs if job.cause}
        before, self._seen = self._seen, set(stuck)
        return [job for sign, job in stuck.items() if sign in before]

"""The figures of a report. Their fields are keys of its JSON, which docs/report.md defines."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gpumond.model.region_summary import RegionSummary

REPORT_VERSION = 1


@dataclass(frozen=True)
class WallTime:
    """Where a rank's time went. All but `warm_up_s` add up to `total_s`."""

    total_s: float
    startup_s: float
    training_s: float
    warm_up_s: float  # the part of the training that its statistics leave out
    phases_s: Mapping[str, float]
    other_regions_s: float
    untimed_s: float


@dataclass(frozen=True)
class StepFigures:
    count: int
    warm_up_count: int
    mean_ms: float
    p50_ms: float | None
    p95_ms: float | None
    p99_ms: float | None
    max_ms: float
    noise: float | None  # the half-width of a 95% interval for the mean, as a share of it
    p50_noise: float | None  # the same for the median


@dataclass(frozen=True)
class RateFigures:
    """The throughput of something that the program counted, over all ranks."""

    total: float
    per_second: float
    noise: float | None = None
    joules_each: float | None = None


@dataclass(frozen=True)
class RegionFigures(RegionSummary):
    depth: int
    in_steps: bool
    ms_per_step: float | None
    share: float | None  # of a step or, outside steps, of the wall time


@dataclass(frozen=True)
class RankFigures:
    rank: int
    host: str
    pid: int | None
    gpus: Sequence[str]
    state: str
    steps: int
    step_ms: float | None
    regions_ms: Mapping[str, float]  # per step, of those that lie directly in it
    cuda_peak_mib: float | None
    rss_mib: float | None


@dataclass(frozen=True)
class JobListing:
    name: str
    began: float
    ended: float
    rank_count: int


@dataclass(frozen=True)
class JobFigures:
    name: str
    began: float
    ended: float
    state: str
    error: str | None
    lead_rank: int
    wall: WallTime
    steps: StepFigures | None
    throughput: Mapping[str, RateFigures]
    energy_joules: float | None
    regions: Sequence[RegionFigures]
    worker_regions: Sequence[RegionFigures]
    ranks: Sequence[RankFigures]


@dataclass(frozen=True)
class IncidentFigures:
    kind: str
    code: int | None
    count: int
    wall_time: float  # of the first
    message: str


@dataclass(frozen=True)
class GpuFigures:
    label: str
    host: str
    index: int | None
    uuid: str | None
    name: str | None
    source: str | None
    ranks: Sequence[int]
    watched_s: float
    down_s: float
    during: str  # what the means are of: "training" or "all"
    utilization: float | None
    sm_activity: float | None
    tensor_activity: float | None
    watts: float | None
    throttled_percent: Mapping[str, float | None]
    peak_memory_mib: float | None
    total_memory_mib: float | None
    peak_celsius: float | None
    energy_joules: float | None
    incidents: Sequence[IncidentFigures]


@dataclass(frozen=True)
class UsageRow:
    name: str
    busy_gpu_hours: float | None
    idle_gpu_hours: float | None
    unknown_gpu_hours: float
    kwh: float | None


@dataclass(frozen=True)
class Usage:
    by: str
    began: float
    ended: float
    rule: str
    accounts: Sequence[UsageRow]
    total: UsageRow

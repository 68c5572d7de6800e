"""A region's statistics as people read them. A figure that was not measured is None."""

from dataclasses import dataclass

from gpumond.model.region_stats import Measure, RegionStats, Site


@dataclass(frozen=True)
class Times:
    """Milliseconds. `self_total` leaves out the regions inside."""

    measured: int
    total: float
    self_total: float
    mean: float
    p50: float | None
    p95: float | None
    p99: float | None
    max: float


@dataclass(frozen=True)
class Amounts:
    measured: int
    mean: float
    max: float


@dataclass(frozen=True)
class RegionSummary:
    """All the passes through one PATH."""

    path: str
    parent: str | None
    count: int
    raised: int
    overlapped: int
    gpu_ms: Times | None
    host_ms: Times | None
    lag_ms: Amounts | None
    cuda_delta_mib: Amounts | None
    cuda_peak_mib: Amounts | None
    rss_delta_mib: Amounts | None


def _times(measure: Measure, inner_ms: float, scale: float) -> Times | None:
    if measure.mean is None:
        return None
    if not measure.is_sampled:
        scale = 1.0  # a call whose end was missed gets no time
    p50, p95, p99 = measure.percentiles(50, 95, 99)
    total, self_total = measure.total * scale, max(measure.total - inner_ms, 0.0) * scale
    return Times(measure.measured, total, self_total, measure.mean, p50, p95, p99, measure.maximum)


def _amounts(measure: Measure) -> Amounts | None:
    mean = measure.mean
    return None if mean is None else Amounts(measure.measured, mean, measure.maximum)


def summarize(site: Site, stats: RegionStats) -> RegionSummary:
    return RegionSummary(
        path=site.path,
        parent=site.parent,
        count=stats.calls,
        raised=stats.raised,
        overlapped=stats.overlapped,
        gpu_ms=_times(stats.gpu_ms, stats.gpu_inner_ms, stats.gpu_scale),
        host_ms=_times(stats.host_ms, stats.host_inner_ms, stats.scale),
        lag_ms=_amounts(stats.lag_ms),
        cuda_delta_mib=_amounts(stats.cuda_delta_mib),
        cuda_peak_mib=_amounts(stats.cuda_peak_mib),
        rss_delta_mib=_amounts(stats.rss_delta_mib),
    )

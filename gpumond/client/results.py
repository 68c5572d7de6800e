"""What a timer hands back. A figure that was not measured is None."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from gpumond.client.spans import Span
from gpumond.model.client_tags import rates
from gpumond.model.points import Throughput
from gpumond.model.region_stats import Measure, RegionStats, Site


@dataclass(frozen=True)
class Occurrence:
    """One pass through a region."""

    label: str | None = None
    path: str | None = None
    step: int | None = None
    occurrence: int | None = None
    device: int | None = None
    gpu_ms: float | None = None
    host_ms: float | None = None
    lag_ms: float | None = None
    cuda_delta_mib: float | None = None
    cuda_peak_mib: float | None = None
    rss_delta_mib: float | None = None
    raised: bool = False
    overlapped: bool = False


def occurrence_of(span: Span) -> Occurrence:
    logged, memory = span.node.label is not None, span.memory
    return Occurrence(
        label=span.node.label,
        path=span.node.site.path if logged else None,
        step=span.step,
        occurrence=span.occurrence if logged else None,
        device=span.gpu.index if span.gpu else None,
        gpu_ms=span.gpu_ms,
        host_ms=span.host_ms,
        lag_ms=span.lag_ms,
        cuda_delta_mib=memory.cuda_delta_mib if memory else None,
        cuda_peak_mib=memory.cuda_peak_mib if memory else None,
        rss_delta_mib=memory.rss_delta_mib if memory else None,
        raised=span.raised,
        overlapped=span.overlapped,
    )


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

    def flat(self) -> dict[str, Any]:
        """One row of a table, with the same columns whatever was measured."""
        row: dict[str, Any] = {}
        for name, value in dataclasses.asdict(self).items():
            if not name.endswith(("_ms", "_mib")):
                row[name] = value
                continue
            for figure in dataclasses.fields(Times if name in ("gpu_ms", "host_ms") else Amounts):
                row[f"{name}_{figure.name}"] = value and value[figure.name]
        return row


def _times(measure: Measure, inner_ms: float, scale: float) -> Times | None:
    if measure.mean is None:
        return None
    p50, p95, p99 = map(measure.percentile, (50, 95, 99))
    total, self_total = measure.total * scale, max(measure.total - inner_ms, 0.0) * scale
    return Times(measure.measured, total, self_total, measure.mean, p50, p95, p99, measure.maximum)


def _amounts(measure: Measure) -> Amounts | None:
    mean = measure.mean
    return None if mean is None else Amounts(measure.measured, mean, measure.maximum)


def summarize(site: Site, stats: RegionStats) -> RegionSummary:
    is_sampled = stats.host_ms.weight > stats.host_ms.measured
    scale = stats.scale if is_sampled else 1.0  # a call whose end was missed gets no time
    return RegionSummary(
        path=site.path,
        parent=site.parent,
        count=stats.calls,
        raised=stats.raised,
        overlapped=stats.overlapped,
        gpu_ms=_times(stats.gpu_ms, stats.gpu_inner_ms, scale),
        host_ms=_times(stats.host_ms, stats.host_inner_ms, scale),
        lag_ms=_amounts(stats.lag_ms),
        cuda_delta_mib=_amounts(stats.cuda_delta_mib),
        cuda_peak_mib=_amounts(stats.cuda_peak_mib),
        rss_delta_mib=_amounts(stats.rss_delta_mib),
    )


class Summary(Mapping[str, RegionSummary]):
    """Each PATH's statistics, in the order in which they first ended."""

    def __init__(
        self, totals: Mapping[Site, RegionStats], throughput: Mapping[str, Throughput]
    ) -> None:
        merged: dict[str, RegionStats] = defaultdict(RegionStats)
        for site, stats in totals.items():
            merged[site.path].merge(stats)
        # Of a PATH's sites, the one with the most calls says where it hangs in the tree.
        sites = {site.path: site for site in sorted(totals, key=lambda site: totals[site].calls)}
        self._regions = {path: summarize(sites[path], stats) for path, stats in merged.items()}
        outermost = [
            summarize(site, stats) for site, stats in totals.items() if site.parent not in merged
        ]
        self.total_gpu_ms = _total([region.gpu_ms for region in outermost])
        self.total_host_ms = _total([region.host_ms for region in outermost])
        self.per_second = dict(rates(throughput))
        self.counts = {
            f"{phase}/{name}" if phase else name: amount
            for phase, counted in throughput.items()
            for name, amount in counted.counts.items()
        }

    def __getitem__(self, path: str) -> RegionSummary:
        return self._regions[path]

    def __iter__(self) -> Iterator[str]:
        return iter(self._regions)

    def __len__(self) -> int:
        return len(self._regions)

    def __repr__(self) -> str:
        return f"Summary({self._regions!r})"


def _total(times: list[Times | None]) -> float | None:
    return sum(each.total for each in times if each) if any(times) else None

"""What a timer hands back. A figure that was not measured is None."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from gpumond.client.spans import Span
from gpumond.model.client_tags import rates
from gpumond.model.points import Throughput
from gpumond.model.region_stats import RegionStats, Site
from gpumond.model.region_summary import RegionSummary, Times, summarize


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

"""What a timer hands back. A figure that was not measured is None."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from gpumond.client.aggregate.totals import Totals, regrouped
from gpumond.client.record.marks import FinishedRegion
from gpumond.model.displays import regions_as_html, regions_as_text
from gpumond.model.metrics.client_tags import rates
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


def occurrence_of(region: FinishedRegion) -> Occurrence:
    start, gpu, memory = region.start, region.gpu, region.memory
    is_logged = start.node.label is not None
    return Occurrence(
        label=start.node.label,
        path=start.node.site.path if is_logged else None,
        step=start.step,
        occurrence=start.occurrence if is_logged else None,
        device=start.stream.device.index if start.stream else None,
        gpu_ms=gpu.ms,
        host_ms=region.host_ms,
        lag_ms=gpu.lag_ms,
        cuda_delta_mib=memory.cuda_delta_mib if memory else None,
        cuda_peak_mib=memory.cuda_peak_mib if memory else None,
        rss_delta_mib=memory.rss_delta_mib if memory else None,
        raised=region.outcome == "raised",
        overlapped=gpu.overlapped,
    )


class Summary(Mapping[str, RegionSummary]):
    """Each PATH's statistics, in the order in which they first ended."""

    def __init__(self, totals: Totals) -> None:
        by_site = regrouped(totals.all_regions(), lambda _, site: site)
        by_path = regrouped(totals.all_regions(), lambda _, site: site.path)
        # Of a PATH's sites, the one with the most calls says where it hangs in the tree.
        sites = {site.path: site for site in sorted(by_site, key=lambda site: by_site[site].calls)}
        self._regions = {path: summarize(sites[path], stats) for path, stats in by_path.items()}
        outermost = [summarize(s, stats) for s, stats in by_site.items() if s.parent not in by_path]
        self.total_gpu_ms = _total([region.gpu_ms for region in outermost])
        self.total_host_ms = _total([region.host_ms for region in outermost])
        self.per_second = dict(rates(totals.throughput))
        self.counts = {
            f"{phase}/{name}" if phase else name: amount
            for phase, counted in totals.throughput.items()
            for name, amount in counted.counts.items()
        }

    def __getitem__(self, path: str) -> RegionSummary:
        return self._regions[path]

    def __iter__(self) -> Iterator[str]:
        return iter(self._regions)

    def __len__(self) -> int:
        return len(self._regions)

    def __repr__(self) -> str:
        return regions_as_text(self)

    def _repr_html_(self) -> str:
        return regions_as_html(self)


def _total(times: list[Times | None]) -> float | None:
    return sum(each.total for each in times if each) if any(times) else None

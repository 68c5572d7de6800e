"""The tree of regions as a table, with the untimed rest of each region that holds others."""

import itertools
from collections.abc import Iterator, Sequence

from gpumond.model.printing import units
from gpumond.model.printing.units import MISSING, number
from gpumond.model.region_summary import Amounts, Times
from gpumond.report.analyse.job_figures import RegionFigures
from gpumond.report.views.document import Table

_DETAILS = ["p50", "p95", "p99", "max", "lag", "CUDA +", "CUDA peak", "RSS +"]


def region_table(regions: Sequence[RegionFigures]) -> Table:
    """In steps, times and calls are per step. Percentiles and memory are of single calls."""
    if regions[0].in_steps:
        heading = ["", "calls", "GPU", "host", "share", *_DETAILS]
        return Table(heading, list(_rows(regions, regions[0].count)))
    heading = ["", "calls", "GPU, s", "host, s", "share", "p50, ms", *_DETAILS[1:]]
    return Table(heading, list(_rows(regions, None)))


def _rows(regions: Sequence[RegionFigures], steps: int | None) -> Iterator[list[str]]:
    """`regions` are in the order of the tree."""

    def sums(region: RegionFigures) -> list[float | None]:
        times = region.gpu_ms, region.host_ms
        if steps:
            return [each.mean * region.count / steps if each else None for each in times]
        return [each.total / 1e3 if each else None for each in times]

    tops = [index for index, region in enumerate(regions) if region.depth == regions[0].depth]
    for start, end in itertools.pairwise([*tops, len(regions)]):
        region, *inside = regions[start:end]
        indent = "  " * region.depth
        name = indent + (region.path.rpartition("/")[2] if region.depth else region.path)
        figures = [*map(number, sums(region)), units.percent(region.share), *_details(region)]
        yield [name, f"{region.count / steps:.3g}" if steps else f"{region.count:,}", *figures]
        yield from _rows(inside, steps)
        if children := [each for each in inside if each.depth == region.depth + 1]:
            columns = zip(*([*sums(each), each.share] for each in [region, *children]), strict=True)
            *times, share = (_rest(whole, parts) for whole, *parts in columns)
            figures = [*map(number, times), units.percent(share), *[""] * len(_DETAILS)]
            yield [f"{indent}  (untimed)", "", *figures]


def _rest(whole: float | None, parts: Sequence[float | None]) -> float | None:
    return None if whole is None else max(whole - sum(filter(None, parts)), 0.0)


def _details(region: RegionFigures) -> list[str]:
    def of(figures: Times | Amounts | None, name: str) -> str:
        return number(getattr(figures, name)) if figures else MISSING

    times = region.gpu_ms or region.host_ms
    return [
        *(of(times, name) for name in ("p50", "p95", "p99", "max")),
        of(region.lag_ms, "mean"),
        of(region.cuda_delta_mib, "mean"),
        of(region.cuda_peak_mib, "max"),
        of(region.rss_delta_mib, "mean"),
    ]

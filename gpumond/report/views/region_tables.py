"""The tree of regions as a table, with the untimed rest of each region that holds others."""

import itertools
from collections.abc import Callable, Iterator, Sequence

from gpumond.model import units
from gpumond.model.region_summary import Amounts, Times
from gpumond.model.units import MISSING, number
from gpumond.report.analyse.figures import RegionFigures
from gpumond.report.views.document import Table

_DETAILS = ["p50", "p95", "p99", "max", "lag", "CUDA +", "CUDA peak", "RSS +"]


def step_table(regions: Sequence[RegionFigures]) -> Table:
    """Times and calls are per step. Percentiles and memory are of single calls."""
    steps = regions[0].count

    def per_step(times: Times | None, calls: int) -> float | None:
        return times.mean * calls / steps if times else None

    def sums(region: RegionFigures) -> list[float | None]:
        return [per_step(region.gpu_ms, region.count), per_step(region.host_ms, region.count)]

    rows = _rows(regions, sums, lambda region: f"{region.count / steps:.3g}")
    return Table(["", "calls", "GPU", "host", "share", *_DETAILS], list(rows))


def other_regions_table(regions: Sequence[RegionFigures]) -> Table:
    def sums(region: RegionFigures) -> list[float | None]:
        return [times.total / 1e3 if times else None for times in (region.gpu_ms, region.host_ms)]

    rows = _rows(regions, sums, lambda region: f"{region.count:,}")
    return Table(["", "calls", "GPU, s", "host, s", "share", "p50, ms", *_DETAILS[1:]], list(rows))


def _rows(
    regions: Sequence[RegionFigures],
    sums: Callable[[RegionFigures], list[float | None]],
    calls: Callable[[RegionFigures], str],
) -> Iterator[list[str]]:
    """`regions` are in the order of the tree."""
    tops = [index for index, region in enumerate(regions) if region.depth == regions[0].depth]
    for start, end in itertools.pairwise([*tops, len(regions)]):
        region, *inside = regions[start:end]
        indent = "  " * region.depth
        name = indent + (region.path.rpartition("/")[2] if region.depth else region.path)
        figures = [*map(number, sums(region)), units.percent(region.share), *_details(region)]
        yield [name, calls(region), *figures]
        yield from _rows(inside, sums, calls)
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

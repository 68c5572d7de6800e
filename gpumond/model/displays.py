"""The client's results as a prompt and a notebook show them. `print_report()` has every column."""

from collections.abc import Iterator, Mapping, Sequence

from gpumond.model.printing.tables import html_table, table_lines
from gpumond.model.printing.units import MISSING, number, percent
from gpumond.model.region_summary import RegionSummary

Regions = Mapping[str, RegionSummary]

_ROWS_AT_PROMPT, _ROWS_IN_NOTEBOOK = 12, 60
_COLUMNS_AT_PROMPT = 5
_NOTHING = "No region has been timed."


def regions_as_text(regions: Regions, *, ranked: bool = False) -> str:
    if not regions:
        return _NOTHING
    rows, note = _table(regions, ranked, _ROWS_AT_PROMPT)
    return "\n".join([*table_lines([row[:_COLUMNS_AT_PROMPT] for row in rows]), note])


def regions_as_html(regions: Regions, *, ranked: bool = False) -> str:
    if not regions:
        return _NOTHING
    return html_table(*_table(regions, ranked, _ROWS_IN_NOTEBOOK))


def _table(regions: Regions, ranked: bool, limit: int) -> tuple[list[Sequence[str]], str]:
    """A tree or, if `ranked`, a list by self time. One that is too long keeps its dearest rows."""
    on_gpu = any(region.gpu_ms for region in regions.values())
    times = {path: each.gpu_ms if on_gpu else each.host_ms for path, each in regions.items()}
    taken = {
        path: (each.self_total if ranked else each.total) if each else 0.0
        for path, each in times.items()
    }
    whole = sum(each.self_total for each in times.values() if each)
    dearest = sorted(regions, key=lambda path: -taken[path])[:limit]
    kept = {path: region for path, region in regions.items() if path in dearest}
    names = {path: path for path in dearest} if ranked else dict(_tree(kept, None, ""))
    heading = ["region", "calls", "mean", "self" if ranked else "total", "share"]
    rows: list[Sequence[str]] = [[*heading, "p50", "p95", "max", "host mean", "CUDA peak, MiB"]]
    for path, name in names.items():
        region, own = regions[path], times[path]
        mean, *spread = (getattr(own, each, None) for each in ("mean", "p50", "p95", "max"))
        share = percent(taken[path] / whole) if own and whole else MISSING
        host_ms = region.host_ms.mean if on_gpu and region.host_ms else None
        peak_mib = region.cuda_peak_mib.max if region.cuda_peak_mib else None
        main = [
            name,
            f"{region.count:,}",
            number(mean),
            number(taken[path] if own else None),
            share,
        ]
        rows.append([*main, *map(number, (*spread, host_ms, peak_mib))])
    note = f"Times are in ms, on the {'GPU' if on_gpu else 'host'}."
    if len(regions) > limit:
        note += f" These are the dearest {limit} of {len(regions):,}; print_report() has all."
    return rows, note


def _tree(regions: Regions, parent: str | None, indent: str) -> Iterator[tuple[str, str]]:
    for path, region in regions.items():
        if (region.parent if region.parent in regions else None) == parent and path != parent:
            yield path, indent + (path.rpartition("/")[2] if parent else path)
            yield from _tree(regions, path, indent + "  ")

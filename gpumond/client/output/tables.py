"""Results as aligned plain text."""

import sys
from collections.abc import Iterator, Sequence
from typing import IO, Literal

from gpumond.client.results import Summary
from gpumond.model.errors import SettingError
from gpumond.model.printing.tables import table_lines
from gpumond.model.printing.text import counted
from gpumond.model.region_summary import Amounts, RegionSummary, Times

Unit = Literal["s", "ms", "us", "ns", "auto", "row"]

_MS_IN = {"s": 1e3, "ms": 1.0, "us": 1e-3, "ns": 1e-6}
_MISSING = "-"


def choose_unit(unit: str, times_ms: Sequence[float | None]) -> str:
    """`unit` if it is a fixed one, else the largest in which the middle time is 1 or more."""
    if unit in _MS_IN:
        return unit
    if unit not in ("auto", "row"):
        raise SettingError(f"unit={unit!r} cannot be used. Give {', '.join(_MS_IN)}, auto or row.")
    known = sorted(filter(None, times_ms)) or [1.0]
    return next((name for name, ms in _MS_IN.items() if known[len(known) // 2] >= ms), "ns")


def in_unit(time_ms: float | None, unit: str) -> str:
    if time_ms is None:
        return _MISSING
    value = time_ms / _MS_IN[unit]
    return f"{value:.3f}" if unit != "ns" else f"{value:.0f}"


def print_table(rows: Sequence[Sequence[str]], notes: Sequence[str], file: IO[str] | None) -> None:
    """The first row is the heading. A column in which nothing was measured is left out."""
    columns = [c for c in zip(*rows, strict=True) if len(c) == 1 or set(c[1:]) - {_MISSING, ""}]
    lines = table_lines(list(zip(*columns, strict=True)))
    file = file or sys.stdout
    encoding = getattr(file, "encoding", None) or "utf-8"
    text = "\n".join([*lines, *notes])
    print(text.encode(encoding, "backslashreplace").decode(encoding), file=file)


def print_summary(
    summary: Summary, unit: str, file: IO[str] | None, *, ranked: bool = False
) -> None:
    """A tree in the order of first occurrence or, if `ranked`, a list by falling self time."""
    shared = choose_unit(
        unit, [_main(region).mean for region in summary.values() if region.host_ms]
    )
    if not summary:
        print("No region has been timed.", file=file)
        return
    clock = "GPU" if any(region.gpu_ms for region in summary.values()) else "host"
    heading = ["region", "calls", *(["unit"] if unit == "row" else [])]
    heading += [f"{clock} total", "self", "share", "mean", "p50", "p95", "p99", "max"]
    heading += ["host total", "host mean", "lag", "CUDA +MiB", "peak MiB", "RSS +MiB", "read"]
    whole_ms = summary.total_gpu_ms if clock == "GPU" else summary.total_host_ms
    rows = [heading]
    for name, region in _ranking(summary) if ranked else _tree(summary, None, ""):
        own = choose_unit(unit, [_main(region).mean]) if region.host_ms else shared
        figures = _figures(region, clock, whole_ms, own if unit == "row" else shared)
        rows.append([name, str(region.count), *([own] if unit == "row" else []), *figures])
    print_table(rows, list(_notes(summary, None if unit == "row" else shared)), file)


def _main(region: RegionSummary) -> Times:
    return region.gpu_ms or region.host_ms or Times(0, 0.0, 0.0, 0.0, None, None, None, 0.0)


def _ranking(summary: Summary) -> Iterator[tuple[str, RegionSummary]]:
    regions = sorted(summary.values(), key=lambda region: -_main(region).self_total)
    return ((region.path, region) for region in regions)


def _tree(summary: Summary, parent: str | None, indent: str) -> Iterator[tuple[str, RegionSummary]]:
    for path, region in summary.items():
        # The region around may be open still, and so not in the summary.
        if (region.parent if region.parent in summary else None) == parent and path != parent:
            yield indent + (path.rpartition("/")[2] if parent else path), region
            yield from _tree(summary, path, indent + "  ")


def _figures(region: RegionSummary, clock: str, whole_ms: float | None, unit: str) -> list[str]:
    def time(figures: Times | Amounts | None, name: str) -> str:
        return in_unit(getattr(figures, name, None), unit)

    def mib(amounts: Amounts | None, name: str) -> str:
        return _MISSING if amounts is None else f"{getattr(amounts, name):.1f}"

    main, host = (region.gpu_ms, region.host_ms) if clock == "GPU" else (region.host_ms, None)
    return [
        time(main, "total"),
        time(main, "self_total"),
        f"{main.total / whole_ms:.1%}" if main and whole_ms else _MISSING,
        *(time(main, name) for name in ("mean", "p50", "p95", "p99", "max")),
        time(host, "total"),
        time(host, "mean"),
        time(region.lag_ms, "mean"),
        mib(region.cuda_delta_mib, "mean"),
        mib(region.cuda_peak_mib, "max"),
        mib(region.rss_delta_mib, "mean"),
        str(region.rss_delta_mib.measured) if region.rss_delta_mib else _MISSING,
    ]


def _notes(summary: Summary, unit: str | None) -> Iterator[str]:
    totals = {"GPU": summary.total_gpu_ms, "host": summary.total_host_ms}
    total_unit = unit or choose_unit("auto", list(totals.values()))
    known = [f"{name} {in_unit(ms, total_unit)} {total_unit}" for name, ms in totals.items() if ms]
    if unit or known:
        scale = f"Times in {unit}. " if unit else ""
        yield scale + (f"Outermost regions in all: {', '.join(known)}." if known else "")
    for name, rate in summary.per_second.items():
        yield f"{name}: {rate:,.1f} a second, {summary.counts[name]:,.0f} in all."
    for path, region in summary.items():
        timed = _main(region).measured
        troubles = {
            "not timed": region.count - timed,
            "raised": region.raised,
            "overlapped another region on their stream": region.overlapped,
        }
        if said := [f"{calls:,} {trouble}" for trouble, calls in troubles.items() if calls]:
            yield f"{path}: of {counted(region.count, 'call')}, {', '.join(said)}."

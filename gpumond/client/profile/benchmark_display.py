"""A benchmark's result as a prompt and a notebook show it."""

from typing import TYPE_CHECKING

from gpumond.client.output.tables import choose_unit, in_unit
from gpumond.model.printing.tables import html_table
from gpumond.model.printing.text import counted, printable

if TYPE_CHECKING:
    from gpumond.client.profile.benchmark import Benchmark

_FIGURES = ("median", "trimmed_mean", "iqr", "min", "max")


def as_text(result: "Benchmark") -> str:
    """One line, so that a list of them reads well too."""
    times = result.gpu_ms or result.host_ms
    unit = choose_unit("auto", [times.median])
    pace = f"{in_unit(times.median, unit)} {unit} on the {'GPU' if result.gpu_ms else 'host'}"
    repeats = counted(result.repeats, "call")
    return printable(f"<Benchmark {_title(result)}: {pace}, the median of {repeats}>")


def as_html(result: "Benchmark") -> str:
    unit = choose_unit("auto", [(result.gpu_ms or result.host_ms).median])
    rows = [[_title(result), *(name.replace("_", " ") for name in _FIGURES)]]
    for clock, times in ("GPU", result.gpu_ms), ("host", result.host_ms):
        if times:
            rows.append([clock, *(in_unit(getattr(times, name), unit) for name in _FIGURES)])
    return html_table(rows, f"Times are in {unit}, of {counted(result.repeats, 'call')}.")


def _title(result: "Benchmark") -> str:
    return ", ".join([str(result.label), *(f"{k}={value}" for k, value in result.extra.items())])

"""The steps and the hardware on one time axis, as a figure for plotly.js."""

import html
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from gpumond.model.text import printable
from gpumond.report.figures import Report
from gpumond.report.load.case import Case
from gpumond.report.load.hardware import Hardware
from gpumond.report.load.ranks import Rank
from gpumond.report.load.sketches import Trace

_RANKS_DRAWN, _GPUS_DRAWN = 4, 16
_PANEL_PX, _GAP_PX, _MARGIN_PX = 150, 44, 70
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#7a68a6", "#888888")
_GRID, _INCIDENT = "#e6e6e6", "#c62828"


@dataclass(frozen=True)
class Line:
    name: str
    trace: Trace | None
    colour: int
    dotted: bool = False


@dataclass(frozen=True)
class Panel:
    title: str
    lines: Sequence[Line]
    logarithmic: bool = False
    top: float | None = None


def figure(report: Report, case: Case) -> dict[str, Any] | None:
    named = {finding.rank for finding in report.findings}
    ranks = sorted(case.ranks, key=lambda rank: (rank is not case.lead, rank.number not in named))
    named_gpus = {finding.gpu for finding in report.findings}
    gpus = sorted(case.gpus, key=lambda gpu: gpu.name not in named_gpus)[:_GPUS_DRAWN]
    panels = list(_panels(ranks[:_RANKS_DRAWN], gpus, case.hosts[:_RANKS_DRAWN]))
    panels = [panel for panel in panels if any(line.trace for line in panel.lines)]
    if not panels:
        return None
    data = [
        _plotted(line, number)
        for number, panel in enumerate(panels, 1)
        for line in panel.lines
        if line.trace
    ]
    note = f"{len(gpus)} of {len(case.gpus)} GPUs are drawn. " if len(gpus) < len(case.gpus) else ""
    note += f"{_RANKS_DRAWN} of {len(ranks)} ranks are drawn. " if ranks[_RANKS_DRAWN:] else ""
    return {"data": data, "layout": _layout(panels, report), "note": note}


def _panels(
    ranks: Sequence[Rank], gpus: Sequence[Hardware], hosts: Sequence[Hardware]
) -> Iterator[Panel]:
    def of_ranks(trace: str, name: str, *, dotted: bool = False) -> Iterator[Line]:
        for colour, rank in enumerate(ranks):
            whose = f", rank {rank.number}" if len(ranks) > 1 else ""
            yield Line(name + whose, getattr(rank.traces, trace), colour, dotted)

    def of_gpus(tag: str, suffix: str = "", *, dotted: bool = False) -> Iterator[Line]:
        for colour, gpu in enumerate(gpus):
            yield Line(gpu.name + suffix, _trace_of(gpu, tag), colour, dotted)

    slowest = of_ranks("slowest_step_ms", "longest on the host", dotted=True)
    yield Panel("Step, ms", [*of_ranks("step_ms", "mean"), *slowest], logarithmic=True)
    if ranks and (lead := ranks[0].traces):
        regions = lead.in_step_ms or lead.per_call_ms
        lines = [Line(path, regions[path], colour) for colour, path in enumerate(regions)]
        yield Panel(f"Regions, ms a {'step' if lead.in_step_ms else 'call'}", lines, True)
    sm = of_gpus("utilization/sm", ", SMs", dotted=True)
    yield Panel("GPU utilization, %", [*of_gpus("utilization"), *sm], top=105)
    tensors = of_ranks("allocated_mib", "tensors", dotted=True)
    yield Panel("GPU memory, MiB", [*of_gpus("memory_used/peak", ", peak"), *tensors])
    yield Panel("Power, W", [*of_gpus("power/watts")])
    yield Panel("Temperature, °C", [*of_gpus("temperature/celsius")])
    cpus = [Line(h.header.host, _trace_of(h, "cpu/percent"), n) for n, h in enumerate(hosts)]
    yield Panel("Host CPU, %", cpus, top=105)
    yield Panel("RSS, MiB", [*of_ranks("rss_mib", "RSS")])


def _trace_of(hardware: Hardware, tag: str) -> Trace | None:
    return hardware.traces.get(tag) if hardware.traces else None


def _plotted(line: Line, panel: int) -> dict[str, Any]:
    assert line.trace
    dots = list(line.trace.dots())
    return {
        "name": _literal(line.name),
        "x": [_local(wall_time) for wall_time, _ in dots],
        "y": [value and float(f"{value:.5g}") for _, value in dots],
        "yaxis": f"y{_suffix(panel)}",
        "legend": f"legend{_suffix(panel)}",
        "mode": "lines+markers" if len(dots) < 60 else "lines",
        "marker": {"size": 4},
        "line": {
            "color": _COLOURS[line.colour % len(_COLOURS)],
            "dash": "dot" if line.dotted else "solid",
            "width": 1.5,
            "simplify": False,
        },
    }


def _layout(panels: Sequence[Panel], report: Report) -> dict[str, Any]:
    plot_px = len(panels) * (_PANEL_PX + _GAP_PX)
    incidents = [incident for gpu in report.gpus for incident in gpu.incidents]
    layout: dict[str, Any] = {
        "height": plot_px + _MARGIN_PX,
        "margin": {"t": 20, "b": _MARGIN_PX - 20, "l": 60, "r": 200},
        "font": {"family": "system-ui, sans-serif", "size": 12},
        "showlegend": True,
        "hovermode": "x unified",
        "xaxis": {"type": "date", "anchor": f"y{_suffix(len(panels))}", "gridcolor": _GRID},
        "annotations": [],
        "shapes": [
            {"type": "line", "yref": "paper", "y0": 0, "y1": 1}
            | dict.fromkeys(("x0", "x1"), _local(incident.wall_time))
            | {"line": {"color": _INCIDENT, "width": 1, "dash": "dash"}}
            for incident in incidents
        ],
    }
    for number, panel in enumerate(panels, 1):
        top = 1 - ((number - 1) * (_PANEL_PX + _GAP_PX) + _GAP_PX) / plot_px
        layout[f"yaxis{_suffix(number)}"] = {
            "domain": [max(top - _PANEL_PX / plot_px, 0), top],
            "type": "log" if panel.logarithmic else "linear",
            "range": panel.top and [0, panel.top],
            "rangemode": "tozero",
            "nticks": 4 if panel.logarithmic else 6,
            "tickformat": ",~r" if panel.logarithmic else "",  # or 50 and 500 both read as 5
            "gridcolor": _GRID,
        }
        layout[f"legend{_suffix(number)}"] = {"y": top, "yanchor": "top", "maxheight": _PANEL_PX}
        title = {"text": f"<b>{panel.title}</b>", "showarrow": False, "yanchor": "bottom"}
        layout["annotations"].append(title | {"xref": "paper", "yref": "paper", "x": 0, "y": top})
    return layout


def _suffix(number: int) -> str:
    return "" if number == 1 else str(number)


def _local(wall_time: float) -> str:
    return datetime.fromtimestamp(wall_time).isoformat(" ", "milliseconds")


def _literal(text: str) -> str:
    """plotly takes some HTML in names, links among it."""
    return html.escape(printable(text), quote=False)

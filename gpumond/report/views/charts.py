"""The steps and the hardware on one time axis, as a figure for plotly.js."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from gpumond.model.text import html_literal
from gpumond.report.analyse.account import Account
from gpumond.report.analyse.downsample import Curve
from gpumond.report.analyse.hardware import Hardware
from gpumond.report.analyse.ranks import REGIONS_CHARTED, Rank
from gpumond.report.analyse.series import BATCHES_CHARTED, BatchTime
from gpumond.report.findings.report import Report

_RANKS_DRAWN, _GPUS_DRAWN = 4, 16
_PANEL_PX, _GAP_PX, _MARGIN_PX = 150, 44, 70
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#7a68a6", "#888888")
_GRID, _INCIDENT = "#e6e6e6", "#c62828"


class Line(NamedTuple):
    name: str
    curve: Curve
    colour: int
    dotted: bool = False


class Panel(NamedTuple):
    title: str
    lines: Sequence[Line]
    logarithmic: bool = False
    top: float | None = None


def figure(report: Report, account: Account) -> dict[str, Any] | None:
    lead, named = account.lead, {finding.rank for finding in report.findings}
    ranks = sorted(account.ranks, key=lambda rank: (rank is not lead, rank.number not in named))
    named_gpus = {finding.gpu for finding in report.findings}
    gpus = sorted(account.gpus, key=lambda gpu: gpu.name not in named_gpus)
    panels = list(_panels(ranks[:_RANKS_DRAWN], gpus[:_GPUS_DRAWN], account.hosts[:_RANKS_DRAWN]))
    panels = [panel for panel in panels if any(line.curve for line in panel.lines)]
    if not panels:
        return None
    data = [_plotted(line, n) for n, p in enumerate(panels, 1) for line in p.lines if line.curve]
    note = ""
    for noun, count, limit in ("GPUs", len(gpus), _GPUS_DRAWN), ("ranks", len(ranks), _RANKS_DRAWN):
        if count > limit:
            note += f"{limit} of {count} {noun} are drawn. "
    return {"data": data, "layout": _layout(panels, report), "note": note}


def _panels(
    ranks: Sequence[Rank], gpus: Sequence[Hardware], hosts: Sequence[Hardware]
) -> Iterator[Panel]:
    curves = [_step_curves(rank) | rank.memory_curves for rank in ranks]

    def of_ranks(name: str, *, dotted: bool = False) -> Iterator[Line]:
        for colour, rank in enumerate(ranks):
            whose = f", rank {rank.number}" if len(ranks) > 1 else ""
            yield Line(name + whose, curves[colour].get(name, Curve()), colour, dotted)

    def of_gpus(tag: str, suffix: str = "", *, dotted: bool = False) -> Iterator[Line]:
        for colour, gpu in enumerate(gpus):
            yield Line(gpu.name + suffix, gpu.curves[tag], colour, dotted)

    slowest = of_ranks("longest on the host", dotted=True)
    yield Panel("Step, ms", [*of_ranks("mean"), *slowest], logarithmic=True)
    if ranks:
        in_step = _region_curves(ranks[0])
        regions = in_step or ranks[0].call_curves
        lines = [Line(path, regions[path], colour) for colour, path in enumerate(regions)]
        yield Panel(f"Regions, ms a {'step' if in_step else 'call'}", lines, logarithmic=True)
    sm = of_gpus("utilization/sm", ", SMs", dotted=True)
    yield Panel("GPU utilization, %", [*of_gpus("utilization"), *sm], top=105)
    tensors = of_ranks("tensors", dotted=True)
    yield Panel("GPU memory, MiB", [*of_gpus("memory_used/peak", ", peak"), *tensors])
    yield Panel("Power, W", [*of_gpus("power/watts")])
    yield Panel("Temperature, °C", [*of_gpus("temperature/celsius")])
    cpus = [Line(h.header.host, h.curves["cpu/percent"], n) for n, h in enumerate(hosts)]
    yield Panel("Host CPU, %", cpus, top=105)
    yield Panel("RSS, MiB", [*of_ranks("RSS")])


def _step_curves(rank: Rank) -> dict[str, Curve]:
    mean, slowest = Curve(), Curve()
    for batch in rank.steps.warm_up + rank.steps.series.batches(BATCHES_CHARTED):
        mean.add(batch.ended, batch.step.least_ms)
        mean.add(batch.ended, batch.step.most_ms)
        slowest.add(batch.ended, batch.slowest_ms)
    return {"mean": mean, "longest on the host": slowest}


def _region_curves(rank: Rank) -> dict[str, Curve]:
    """Of the first regions that lie directly in the step. One that did not run took no time."""
    curves: dict[str, Curve] = {}
    for batch in rank.steps.warm_up + rank.steps.series.batches(BATCHES_CHARTED):
        times = {site.path: ms for site, ms in batch.regions.items() if site.parent == site.step}
        for path in list(curves | times)[:REGIONS_CHARTED]:
            time = times.get(path, BatchTime(least_ms=0.0))
            curves.setdefault(path, Curve()).add(batch.ended, time.least_ms)
            curves[path].add(batch.ended, time.most_ms)
    return curves


def _plotted(line: Line, panel: int) -> dict[str, Any]:
    dots = list(line.curve.dots())
    return {
        "name": html_literal(line.name),  # plotly takes some HTML, links among it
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

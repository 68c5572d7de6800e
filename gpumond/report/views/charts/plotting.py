"""Panels and marks in plotly's terms. Colours suit a light and a dark page alike."""

import time
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any

from gpumond.model.printing.text import html_literal
from gpumond.report.analyse.account import Account
from gpumond.report.findings.report import Report
from gpumond.report.views.charts.marks import Mark, marks_of
from gpumond.report.views.charts.panels import (
    GPUS_DRAWN,
    GREY,
    RANKS_DRAWN,
    Line,
    Panel,
    batches_of,
    panels_of,
)

Json = dict[str, Any]

_PANEL_PX, _TITLE_PX, _MARK_PX = 112, 36, 20
_MARGINS_PX = {"t": 6, "b": 44, "l": 56, "r": 170}
_COLOURS = ("#2f8fdd", "#2aa58d", "#9b82e0", "#7cc0ea", "#8fbf5a", "#e0a010", "#d0609a", "#b0805a")
_GRID, _BACKGROUND, _CLEAR = "rgba(136,136,136,0.22)", "rgba(136,136,136,0.5)", "rgba(0,0,0,0)"
_FINDING, _SHADE, _INCIDENT = "#d9600f", "rgba(217,96,15,0.1)", "#e04040"
_AXIS_PX = 19
_CLOCK_FORMATS = [  # by the milliseconds between ticks
    {"dtickrange": [None, 999], "value": "%H:%M:%S.%L"},
    {"dtickrange": [999, 59e3], "value": "%H:%M:%S"},
    {"dtickrange": [59e3, 5 * 3600e3], "value": "%H:%M"},
    {"dtickrange": [5 * 3600e3, None], "value": "%b %-d %H:%M"},
]
_MOMENTS_RULED = 12  # more would hide the lines
_DOTTED_UP_TO = 60
_LONGEST_NAME = 60


def figure(report: Report, account: Account) -> Json | None:
    """With `steps`, from which charts.js numbers the upper axis, and a `note` for the reader."""
    panels = panels_of(account, report.findings)
    if not panels:
        return None
    marks = list(marks_of(report.findings, account))
    batches = batches_of(account.lead) if account.lead else []
    data = [trace for number, panel in enumerate(panels, 1) for trace in _traces(panel, number)]
    data += [_mark_trace(mark, len(panels) + 1) for mark in marks]
    layout = _layout(panels, marks)
    layout["shapes"] = list(_shapes(marks, report))
    if batches:
        _add_upper_axis(data, layout, "step", 2, {"tickmode": "array", "tickvals": []})
    _add_upper_axis(
        data, layout, "time", 3, {"tickmode": "auto", "tickformatstops": _CLOCK_FORMATS}
    )
    steps = [(_local(b.began), _local(b.ended), b.first, b.last) for b in batches]
    return {"data": data, "layout": layout, "steps": steps, "note": _note(data, report, account)}


def _note(data: Sequence[Json], report: Report, account: Account) -> str:
    watched = report.job or report.usage
    zone = time.strftime("%z", time.localtime(watched.ended if watched else None))
    sentences = [f"Times are UTC{zone[:3]}:{zone[3:]}. Drag to zoom, and double-click to go back."]
    if any(trace.get("meta") == "beyond" for trace in data):
        sentences.append("A triangle stands for a value beyond the scale: point at it to read it.")
    if any(gpu.incidents for gpu in report.gpus):
        sentences.append("Dashed red lines are the GPUs' incidents.")
    counts = ("GPUs", len(account.gpus), GPUS_DRAWN), ("ranks", len(account.ranks), RANKS_DRAWN)
    sentences += [f"{most} of {n:,} {noun} are drawn." for noun, n, most in counts if n > most]
    return " ".join(sentences)


def _traces(panel: Panel, number: int) -> Iterator[Json]:
    place = {"yaxis": f"y{_suffix(number)}", "legend": f"legend{_suffix(number)}"}
    background = [line for line in panel.lines if line.colour is None]
    for line in background:  # later lines lie on top
        as_one = {"name": "the others", "legendgroup": f"others{number}", "hoverinfo": "skip"}
        yield _line_trace(line) | place | as_one | {"showlegend": line is background[0]}
    coloured = [line for line in panel.lines if line.colour is not None]
    for order, line in reversed(list(enumerate(coloured))):
        yield _line_trace(line) | place | {"legendrank": order}
        if beyond := [(at, y) for at, y in line.dots if y and panel.top and y > panel.top]:
            yield place | {
                "meta": "beyond",
                "x": [_local(at) for at, _ in beyond],
                "y": [panel.top] * len(beyond),
                "mode": "markers",
                "marker": {"symbol": "triangle-up", "size": 8, "color": _colour(line)},
                "cliponaxis": False,
                "showlegend": False,
                "hoverinfo": "skip",  # the line's own value is shown
            }


def _line_trace(line: Line) -> Json:
    values = [value and float(f"{value:.5g}") for _, value in line.dots]
    around = zip([None, *values], [*values[1:], None], strict=False)
    sizes = [4 if pair == (None, None) else 0 for pair in around]  # a lone dot makes no line
    are_few = len(values) < _DOTTED_UP_TO and line.colour is not None and not line.dotted
    name = line.name if len(line.name) <= _LONGEST_NAME else f"{line.name[:_LONGEST_NAME]}..."
    return {
        "name": html_literal(name),  # plotly takes some HTML, links among it
        "x": [_local(wall_time) for wall_time, _ in line.dots],
        "y": values,
        "mode": "lines+markers" if are_few or any(sizes) else "lines",
        "marker": {"size": 4 if are_few else sizes if any(sizes) else 0, "line": {"width": 0}},
        "line": {
            "color": _colour(line),
            "dash": "dot" if line.dotted else "solid",
            "width": 1 if line.dotted or line.colour is None else 1.7,
            "simplify": False,
        },
    }


def _colour(line: Line) -> str:
    if line.colour is None:
        return _BACKGROUND
    return "#888" if line.colour == GREY else _COLOURS[line.colour % len(_COLOURS)]


def _mark_trace(mark: Mark, axis: int) -> Json:
    """A bar for each period, and a diamond for each moment."""
    times = [each for period in mark.periods for each in (*map(_local, period), None)]
    are_moments = not any(period.length_s for period in mark.periods)
    return {
        "name": f"{mark.number} {mark.finding.kind}",
        "x": times,
        "y": [mark.number] * len(times),
        "yaxis": f"y{axis}",
        "mode": "markers" if are_moments else "lines",
        "marker": {"symbol": "diamond", "size": 9, "color": _FINDING},
        "line": {"color": _FINDING, "width": 8},
        "cliponaxis": not are_moments,
        "showlegend": False,
        "hoverinfo": "skip",
    }


def _shapes(marks: Sequence[Mark], report: Report) -> Iterator[Json]:
    def upright(since: float, until: float) -> Json:
        return {"yref": "paper", "y0": 0, "y1": 1, "x0": _local(since), "x1": _local(until)}

    for mark in marks:
        if mark.is_throughout or len(mark.periods) > _MOMENTS_RULED:
            continue
        for period in mark.periods:
            if period.length_s:
                shade = {"fillcolor": _SHADE, "line": {"width": 0}, "layer": "below"}
                yield upright(*period) | {"type": "rect"} | shade
            else:
                yield upright(*period) | {"type": "line", "line": {"color": _FINDING, "width": 1}}
    for incident in (incident for gpu in report.gpus for incident in gpu.incidents):
        dashes = {"color": _INCIDENT, "width": 1, "dash": "dash"}
        yield upright(incident.wall_time, incident.wall_time) | {"type": "line", "line": dashes}


def _layout(panels: Sequence[Panel], marks: Sequence[Mark]) -> Json:
    marks_px = len(marks) * _MARK_PX
    plot_px = marks_px + len(panels) * (_TITLE_PX + _PANEL_PX)
    layout: Json = {
        "height": plot_px + _MARGINS_PX["t"] + _MARGINS_PX["b"],
        "margin": dict(_MARGINS_PX),
        "font": {"family": "system-ui, sans-serif", "size": 12, "color": "#888"},
        "paper_bgcolor": _CLEAR,
        "plot_bgcolor": _CLEAR,
        "modebar": {
            "orientation": "v",
            "bgcolor": _CLEAR,
            "color": _BACKGROUND,
            "activecolor": _COLOURS[0],
        },
        "showlegend": True,
        "hovermode": "x unified",
        "xaxis": {
            "type": "date",
            "anchor": f"y{_suffix(len(panels))}",
            "gridcolor": _GRID,
            "tickangle": 0,
            "nticks": 6,
            "spikecolor": _BACKGROUND,
            "spikethickness": -1,  # below 0 it has no white border
        },
        "annotations": [],
    }
    for number, panel in enumerate(panels, 1):
        top = 1 - (marks_px + number * _TITLE_PX + (number - 1) * _PANEL_PX) / plot_px
        layout[f"yaxis{_suffix(number)}"] = {
            "domain": [max(top - _PANEL_PX / plot_px, 0), top],
            **({"range": [0, panel.top]} if panel.top else {"rangemode": "tozero"}),
            "nticks": 5,
            "tickformat": ",~g",
            "gridcolor": _GRID,
            "zerolinecolor": _BACKGROUND,
        }
        legend = {"y": top, "yanchor": "top", "maxheight": _PANEL_PX + _TITLE_PX / 2}
        layout[f"legend{_suffix(number)}"] = legend | {"tracegroupgap": 0}
        title = _label(f"<b>{panel.title}</b>", x=0, y=top, yanchor="bottom", yshift=4)
        layout["annotations"].append(title)
    if marks:
        layout[f"yaxis{len(panels) + 1}"] = {
            "domain": [1 - marks_px / plot_px, 1],
            "range": [marks[-1].number + 0.5, marks[0].number - 0.5],
            "visible": False,
            "fixedrange": True,
        }
    for mark in marks:
        text = f"<b>{mark.number}</b> {mark.finding.kind}"
        place = {"yref": f"y{len(panels) + 1}", "y": mark.number, "xanchor": "left", "xshift": 24}
        layout["annotations"].append(_label(text, x=1, **place))
    return layout


def _add_upper_axis(data: list[Json], layout: Json, name: str, number: int, ticks: Json) -> None:
    """Above those that are there. plotly draws an axis only if some trace is on it."""
    data.append({"x": [], "y": [], "xaxis": f"x{number}", "showlegend": False, "name": name})
    above_px = layout["margin"]["t"] - _MARGINS_PX["t"]
    layout["margin"]["t"] += _AXIS_PX
    layout["height"] += _AXIS_PX
    layout[f"xaxis{number}"] = ticks | {
        "type": "date",
        "overlaying": "x",
        "matches": "x",
        "side": "top",
        "anchor": "free",
        "position": 1,
        "showgrid": False,
        "ticks": "outside",
        "ticklen": 3 + above_px,
        "tickcolor": _CLEAR if above_px else _BACKGROUND,
        "tickangle": 0,
        "nticks": 6,
    }
    place = {"xanchor": "left", "yanchor": "bottom", "xshift": 24, "yshift": 2 + above_px}
    layout["annotations"].append(_label(name, x=1, y=1, **place))


def _label(text: str, **place: object) -> Json:
    return {"text": text, "showarrow": False, "xref": "paper", "yref": "paper", **place}


def _suffix(number: int) -> str:
    return "" if number == 1 else str(number)


def _local(wall_time: float) -> str:
    return datetime.fromtimestamp(wall_time).isoformat(" ", "milliseconds")

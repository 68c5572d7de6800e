"""A Document and its charts as one HTML page that needs no network."""

import json
from collections.abc import Iterator
from importlib import resources
from string import Template
from typing import Any

from gpumond.model.text import html_literal
from gpumond.report.views.document import Block, Card, Document, Table

_CHART_HELP = (
    "Drag to zoom, and double-click to go back. Each line keeps the highest and lowest values of "
    "every thousandth of the time, so no spike is lost. Dashed red lines are incidents."
)


def render(document: Document, figure: dict[str, Any] | None) -> str:
    body = [part for card in document.findings for part in _block(card)]
    scripts = ""
    if figure:
        body += ["<h2>Over time</h2>", _tag("p", figure["note"] + _CHART_HELP)]
        body.append('<div id="charts"></div>')
        scripts = _scripts(figure)
    for title, blocks in document.sections.items():
        body.append(_tag("h2", title))
        body += (part for block in blocks for part in _block(block))
    template = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    return Template(template).substitute(
        verdict=html_literal(document.verdict),
        mood="well" if document.is_well else "unwell",
        subject=html_literal(document.subject),
        body="\n".join(body),
        scripts=scripts,
    )


def _scripts(figure: dict[str, Any]) -> str:
    from plotly.offline import get_plotlyjs

    data = json.dumps(figure, separators=(",", ":")).replace("<", "\\u003c")  # no </script>
    buttons = [["zoom2d", "pan2d", "autoScale2d", "toImage"]]  # none that leads to a web site
    config = {"responsive": True, "displaylogo": False, "modeBarButtons": buttons}
    draw = f"Plotly.newPlot('charts', {{...{data}, config: {json.dumps(config)}}});"
    return f"<script>{get_plotlyjs()}</script>\n<script>{draw}</script>"


def _block(block: Block) -> Iterator[str]:
    match block:
        case Card():
            yield '<section class="finding">'
            yield f"<h3>{html_literal(block.title)} {_tag('code', block.kind)}</h3>"
            fields = (_tag("dt", name) + _tag("dd", text) for name, text in block.fields.items())
            yield f"<dl>{''.join(fields)}</dl></section>"
        case list():
            yield f"<ul>{''.join(_tag('li', item) for item in block)}</ul>"
        case Table():
            yield from _table(block.without_empty_columns())
        case _:
            yield _tag("p", block)


def _table(table: Table) -> Iterator[str]:
    yield '<div class="table"><table>'
    for row in [table.heading, *table.rows]:
        tag = "th" if row is table.heading else "td"
        kinds = ["name"] * table.text_columns + ["figure"] * len(row)
        cells = map(f'<{tag} class="{{}}">{{}}</{tag}>'.format, kinds, map(html_literal, row))
        yield f"<tr>{''.join(cells)}</tr>"
    yield "</table></div>"


def _tag(name: str, text: str) -> str:
    return f"<{name}>{html_literal(text)}</{name}>"

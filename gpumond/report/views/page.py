"""A Document as HTML: a page that needs no network, or a part of another's page."""

import html
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from importlib import resources
from pathlib import PurePath
from string import Template
from typing import Any

from gpumond.model.printing.tables import NO_FORMULAS
from gpumond.model.printing.text import html_literal, printable
from gpumond.model.printing.units import percent
from gpumond.report.views.document import Bar, Block, Card, Document, Table

_SHADES = {"work": 5, "loss": 3, "plain": 3}  # that report.css has of each tone
_CODE = re.compile(r"(?<!\S)`([^`]+)`")


def asset(name: str) -> str:
    return resources.files(__package__).joinpath("assets").joinpath(name).read_text("utf-8")


def plotly_script() -> str:
    from plotly.offline import get_plotlyjs

    return str(get_plotlyjs())


def render(document: Document, figure: dict[str, Any] | None) -> str:
    scripts = []
    if figure:
        data = json.dumps(figure, separators=(",", ":")).replace("<", "\\u003c")  # no </script>
        draw = f"drawCharts(document.getElementById('charts'), {data}, 'page');"
        scripts = [plotly_script(), asset("charts.js"), draw]
    return Template(asset("page.html")).substitute(
        subject=html_literal(document.subject),
        style=asset("report.css"),
        body=body(document, figure),
        scripts="\n".join(f"<script>{script}</script>" for script in scripts),
    )


def for_notebook(document: Document) -> str:
    """Without charts, whose script would add 5 MB to the notebook."""
    return f"<style>{asset('report.css')}</style>\n{body(document, None)}"


def body(document: Document, figure: dict[str, Any] | None) -> str:
    """With an empty element `charts` for the figure, if there is one."""
    mood = "well" if document.is_well else "unwell"
    parts = [
        f'<main class="gpumond {NO_FORMULAS}">',
        f'<h1 class="{mood}">{_prose(document.verdict)}</h1>',
        _tag("p", document.subject),
        f'<div class="facts">{_fields(document.facts)}</div>',
        '<div class="columns"><div>',
        *_picture(document.bars),
        *_findings(document.findings),
        "</div><div>",
    ]
    if figure:
        parts.append('<h2>Over time</h2><div class="charts"><div id="charts"></div></div>')
        parts.append(_tag("p", figure["note"]))
    parts.append("</div></div>")
    for title, blocks in document.sections.items():
        parts += [_tag("h2", title), *map(_block, blocks)]
    return "\n".join([*parts, "</main>"])


def _picture(bars: Sequence[Bar]) -> Iterator[str]:
    if not bars:
        return
    yield '<h2>Where the time went</h2><div class="time">'
    for bar in bars:
        blocks, keys = [], []
        for part in bar.segments:
            shade = f"{part.tone}{part.shade % _SHADES[part.tone]}"
            tip = f'title="{_attribute(f"{part.name}: {part.time}")}"'
            blocks.append(
                f'<i class="{shade}" style="flex-grow: {100 * part.share:.2f}" {tip}></i>'
            )
            text = f"{html_literal(part.name)} {_tag('b', percent(part.share))}"
            keys.append(f'<span {tip}><i class="{shade}"></i>{text}</span>')
        yield f"<div>{html_literal(bar.title)}{_tag('small', bar.time)}</div>"
        yield f'<div><div class="bar">{"".join(blocks)}</div>'
        yield f'<div class="key">{"".join(keys)}</div></div>'
    yield "</div>"


def _findings(cards: Sequence[Card]) -> Iterator[str]:
    if cards:
        yield "<h2>Findings</h2>"
    for number, card in enumerate(cards, 1):
        yield f'<section class="finding"><h3><span class="number">{number}</span>'
        yield f'{html_literal(card.title)} <span class="kind">{card.kind}</span></h3>'
        if place := card.location:
            near = PurePath(*PurePath(place.file).parts[-2:])
            where = html_literal(f"{near}:{place.line}, in {place.function}")
            yield f'<div class="quote"><cite title="{_attribute(place.file)}">{where}</cite>'
            yield f"{_tag('code', card.source) if card.source else ''}</div>"
        yield f"{_fields(card.fields)}</section>"


def _block(block: Block) -> str:
    match block:
        case dict():
            return _fields(block)
        case list():
            return f"<ul>{''.join(f'<li>{_prose(item)}</li>' for item in block)}</ul>"
        case Table():
            return "\n".join(_table(block.without_empty_columns()))
        case _:
            return _tag("p", block)


def _fields(fields: Mapping[str, str]) -> str:
    pairs = (_tag("dt", name) + f"<dd>{_prose(text)}</dd>" for name, text in fields.items())
    return f"<dl>{''.join(pairs)}</dl>"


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


def _prose(text: str) -> str:
    """Our sentences set commands in backticks."""
    return _CODE.sub(r"<code>\1</code>", html_literal(text))


def _attribute(text: str) -> str:
    return html.escape(printable(text))

"""A table as aligned text or as HTML. rich is imported on first use, to keep the client light."""

import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple

from gpumond.model.printing.text import html_literal, printable
from gpumond.model.printing.units import MISSING

NO_FORMULAS = "tex2jax_ignore mathjax_ignore"
"""The classes that keep a notebook from taking the text between two $ for a formula."""

_GAP = "  "
_NARROWEST = 3


class Cell(NamedTuple):
    """A table cell with a rich style, such as "bold red"."""

    text: str
    style: str = ""


def table_lines(
    rows: Sequence[Sequence[str | Cell]], left: Collection[int] = (0,), width: int | None = None
) -> list[str]:
    """Text is never taken as markup. A Cell's style becomes ANSI codes.

    The `left` columns are aligned left. To fit `width` they wrap and, at worst, are left out.
    """
    from rich.cells import cell_len
    from rich.style import Style

    table = [[Cell(cell) if isinstance(cell, str) else cell for cell in row] for row in rows]
    widths = [max(cell_len(printable(c.text)) for c in cells) for cells in zip(*table, strict=True)]
    while width and left and sum(w + len(_GAP) for w in widths if w) > width + len(_GAP):
        widest = max(left, key=lambda column: widths[column])
        if not widths[widest]:
            break
        widths[widest] = widths[widest] - 1 if widths[widest] > _NARROWEST else 0
    shown = [column for column in range(len(widths)) if widths[column]]
    lines = []
    for row in table:
        wrapped = (_wrap(printable(row[column].text), widths[column]) for column in shown)
        for texts in itertools.zip_longest(*wrapped, fillvalue=""):
            padded = []
            for column, text in zip(shown, texts, strict=True):
                padding = " " * (widths[column] - cell_len(text))
                styled = Style.parse(row[column].style).render(text)
                padded.append(styled + padding if column in left else padding + styled)
            lines.append(_GAP.join(padded).rstrip())
    return lines


def html_table(rows: Sequence[Sequence[str]], note: str) -> str:
    """For a notebook to style. The first row is the heading, and empty columns are left out."""
    columns = [column for column in zip(*rows, strict=True) if set(column[1:]) != {MISSING}]
    heading, *body = zip(*columns, strict=True)

    def row(tag: str, name: str, *figures: str) -> str:
        first = f'<{tag} style="text-align: left; white-space: pre">{html_literal(name)}</{tag}>'
        return f"<tr>{first}{''.join(f'<{tag}>{html_literal(f)}</{tag}>' for f in figures)}</tr>"

    head, lines = row("th", *heading), "".join(row("td", *each) for each in body)
    table = f"<table><thead>{head}</thead><tbody>{lines}</tbody></table>"
    return f'<div class="{NO_FORMULAS}">{table}<p>{html_literal(note)}</p></div>'


def _wrap(text: str, width: int) -> list[str]:
    from rich.console import Console
    from rich.text import Text

    if Text(text).cell_len <= width:
        return [text]
    return [line.plain for line in Text(text).wrap(Console(), width, overflow="fold")]

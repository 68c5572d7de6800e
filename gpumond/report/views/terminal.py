"""A Document as lines of text. Nothing in it is taken as markup, and no table is cut or folded."""

import shutil
from collections.abc import Iterator
from typing import TextIO

import click

from gpumond.model.tables import table_lines
from gpumond.model.text import paragraph, printable
from gpumond.report.views.document import Block, Card, Document, Table

_WIDEST = 100
_INDENT = "  "


def show(document: Document, file: TextIO) -> None:
    """In a pipe there is no colour and nothing is wrapped, so that grep finds whole lines."""
    width = min(shutil.get_terminal_size().columns, _WIDEST) if file.isatty() else None
    encoding = file.encoding or "utf-8"
    text = "\n".join(_lines(document, width))
    click.echo(text.encode(encoding, "backslashreplace").decode(encoding), file)


def _lines(document: Document, width: int | None) -> Iterator[str]:
    colour = "green" if document.is_well else "yellow"
    yield click.style(printable(document.verdict), fg=colour, bold=True)
    yield paragraph(document.subject, width)
    for number, card in enumerate(document.findings, 1):
        yield ""
        yield click.style(printable(f"{number}. {card.title}"), bold=True) + f" [{card.kind}]"
        yield from _block(card, width)
    for title, blocks in document.sections.items():
        yield ""
        if title:
            yield click.style(printable(title), bold=True)
        for block in blocks:
            yield from _block(block, width)


def _block(block: Block, width: int | None) -> Iterator[str]:
    match block:
        case Card():
            for name, text in block.fields.items():
                yield paragraph(text, width, f"   {name:<10}")
        case list():
            yield from (paragraph(item, width, f"{_INDENT}- ") for item in block)
        case Table():
            table = block.without_empty_columns()
            heading, *rows = table_lines([table.heading, *table.rows], range(table.text_columns))
            yield click.style((_INDENT + heading).rstrip(), dim=True)
            yield from ((_INDENT + row).rstrip() for row in rows)
        case _:
            yield paragraph(block, width, _INDENT)

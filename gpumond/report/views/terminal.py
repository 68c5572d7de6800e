"""A Document as lines of text. Nothing in it is taken as markup, and no table is cut or folded."""

import shutil
from collections.abc import Iterator
from typing import TextIO

import click

from gpumond.model.printing.tables import table_lines
from gpumond.model.printing.text import paragraph, printable
from gpumond.report.views.document import Block, Card, Document, Table

_WIDEST = 100
_INDENT = "  "
_NAME_WIDTH = 8
_FINDINGS_IN_BRIEF = 3  # the others get their titles only


def show(document: Document, file: TextIO, *, full: bool = False) -> None:
    """In a pipe there is no colour and nothing is wrapped, so that grep finds whole lines."""
    width = min(shutil.get_terminal_size().columns, _WIDEST) if file.isatty() else None
    encoding = file.encoding or "utf-8"
    lines = list(_lines(document, width, full))
    if document.brief and not full:
        lines += ["", click.style("`gpumond report --full` gives all the figures.", dim=True)]
    click.echo("\n".join(lines).encode(encoding, "backslashreplace").decode(encoding), file)


def plain_text(document: Document) -> str:
    """The short form, without colour."""
    return click.unstyle("\n".join(_lines(document, _WIDEST, full=False)))


def _lines(document: Document, width: int | None, full: bool) -> Iterator[str]:
    colour = "green" if document.is_well else "yellow"
    yield click.style(paragraph(document.verdict, width), fg=colour, bold=True)
    yield paragraph(document.subject, width)
    if full and document.facts:
        yield from _block(document.facts, width)
    brief = None if full else document.brief
    for number, card in enumerate(document.findings, 1):
        yield ""
        yield click.style(paragraph(f"{card.title} [{card.kind}]", width, f"{number}. "), bold=True)
        if not brief or number <= _FINDINGS_IN_BRIEF:
            yield from _card(card, width)
    for title, blocks in (brief or document.sections).items():
        yield ""
        if title:
            yield click.style(printable(title), bold=True)
        for block in blocks:
            yield from _block(block, width)


def _card(card: Card, width: int | None) -> Iterator[str]:
    fields = {}
    if place := card.location:
        fields["Where"] = f"{place.file}:{place.line}, in {place.function}"
    if card.source:
        fields["Line"] = card.source
    for name, text in (fields | dict(card.fields)).items():
        yield paragraph(text, width, f"   {name:<10}")


def _block(block: Block, width: int | None) -> Iterator[str]:
    match block:
        case dict():
            name_width = max([_NAME_WIDTH, *map(len, block)])
            for name, text in block.items():
                yield paragraph(text, width, f"{_INDENT}{printable(name):<{name_width}}  ")
        case list():
            yield from (paragraph(item, width, f"{_INDENT}- ") for item in block)
        case Table():
            table = block.without_empty_columns()
            heading, *rows = table_lines([table.heading, *table.rows], range(table.text_columns))
            yield click.style((_INDENT + heading).rstrip(), dim=True)
            yield from ((_INDENT + row).rstrip() for row in rows)
        case _:
            yield paragraph(block, width, _INDENT)

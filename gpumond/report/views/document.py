"""A report as headings, text and tables, which the terminal and the page both lay out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gpumond.model.units import MISSING


@dataclass(frozen=True)
class Table:
    """The first `text_columns` hold names, and the rest figures."""

    heading: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_columns: int = 1

    def without_empty_columns(self) -> "Table":
        kept = [
            index
            for index in range(len(self.heading))
            if any(row[index] not in (MISSING, "") for row in self.rows)
        ]
        heading, *rows = ([row[index] for index in kept] for row in [self.heading, *self.rows])
        return Table(heading, rows, sum(index < self.text_columns for index in kept))


@dataclass(frozen=True)
class Card:
    """A finding."""

    title: str
    kind: str
    fields: Mapping[str, str]


Block = str | list[str] | Table | Card
"""A string is a paragraph, and a list has bullets."""


@dataclass(frozen=True)
class Document:
    verdict: str
    is_well: bool
    subject: str
    findings: Sequence[Card]
    sections: Mapping[str, Sequence[Block]]  # by title

"""A report as headings, text and tables, which the terminal and the page both lay out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from gpumond.model.locations import Location
from gpumond.model.printing.units import MISSING


@dataclass(frozen=True)
class Table:
    """The first `text_columns` hold names, and the rest figures."""

    heading: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_columns: int = 1

    def first_columns(self, count: int) -> "Table":
        return Table(self.heading[:count], [row[:count] for row in self.rows], self.text_columns)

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
    location: Location | None = None
    source: str | None = None  # the line at `location`


@dataclass(frozen=True)
class Segment:
    """A part of a Bar. Its tone says whether it is work, a loss, or neither."""

    name: str
    share: float
    time: str
    tone: Literal["work", "loss", "plain"]
    shade: int  # which of its tone's colours it has


@dataclass(frozen=True)
class Bar:
    """A length of time, and the parts that it consists of."""

    title: str
    time: str
    segments: Sequence[Segment]


Fields = dict[str, str]
Block = str | list[str] | Fields | Table
"""A string is a paragraph, a list has bullets, and a dict has a name beside each text."""

Sections = Mapping[str, Sequence[Block]]
"""By title."""


@dataclass(frozen=True)
class Document:
    verdict: str
    is_well: bool
    subject: str
    findings: Sequence[Card]
    sections: Sections
    facts: Fields = field(default_factory=dict)  # what ran, and on what
    bars: Sequence[Bar] = ()  # where the time went
    brief: Sections | None = None  # what the short form has in place of `sections`

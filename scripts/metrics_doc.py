#!/usr/bin/env python3
"""Writes the tables of docs/metrics.md from the catalogue. A test checks that they are current."""

import re
from collections.abc import Iterable
from pathlib import Path

from gpumond.model.metrics import catalogue, prometheus

PAGE = Path(__file__).parents[1] / "docs/metrics.md"
_TABLE = re.compile(r"(<!-- (\w+) -->\n)(?:\|.*\n)*")


def tag_table(metrics: Iterable[catalogue.Metric]) -> str:
    rows = [f"| `{m.tag}` | {m.unit} | {m.kind.value} | {m.meaning} |\n" for m in metrics]
    return "".join(["| Tag | Unit | Kind | Meaning |\n", "| --- | --- | --- | --- |\n", *rows])


def series_table(names: Iterable[prometheus.PromMetric]) -> str:
    rows = [f"| `{s.name}` | {s.type} | {s.meaning} |\n" for s in names]
    return "".join(["| Name | Type | Meaning |\n", "| --- | --- | --- |\n", *rows])


def table(name: str) -> str:
    if name.endswith("_SERIES"):
        return series_table(getattr(prometheus, name))
    return tag_table(getattr(catalogue, name))


def with_tables(page: str) -> str:
    """Each comment such as `<!-- GPU_METRICS -->` is followed by that part of the catalogue."""
    return _TABLE.sub(lambda match: match[1] + table(match[2]), page)


if __name__ == "__main__":
    PAGE.write_text(with_tables(PAGE.read_text("utf-8")), "utf-8")

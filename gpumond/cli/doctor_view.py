"""The doctor's findings on the terminal."""

import shutil
from collections.abc import Sequence

import click

from gpumond.model.printing.text import paragraph
from gpumond.workflows.doctor import Check, Outcome

_COLOURS = {Outcome.WORKS: "green", Outcome.LIMITED: "yellow", Outcome.BROKEN: "red"}
_INDENT = " " * 9


def show(checks: Sequence[Check]) -> None:
    width = shutil.get_terminal_size((1000, 0)).columns
    for check in checks:
        lines = [f"{check.subject}: {check.finding}", *check.details]
        if check.fix:
            lines.append(f"Fix: {check.fix}")
        text = "\n".join(paragraph(line, width, _INDENT, hang=2) for line in lines)
        outcome = click.style(check.outcome.value.ljust(len(_INDENT)), _COLOURS[check.outcome])
        click.echo(outcome + text.lstrip())

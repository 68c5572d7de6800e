"""The doctor's findings on the terminal."""

import shutil
import textwrap
from collections.abc import Sequence

import click

from gpumond.model.text import printable
from gpumond.workflows.doctor import Check, Outcome

_COLOURS = {Outcome.WORKS: "green", Outcome.LIMITED: "yellow", Outcome.BROKEN: "red"}
_INDENT = " " * 9


def show(checks: Sequence[Check]) -> None:
    width = shutil.get_terminal_size((1000, 0)).columns
    for check in checks:
        lines = [f"{check.subject}: {check.finding}", *check.details]
        if check.fix:
            lines.append(f"Fix: {check.fix}")
        text = "\n".join(
            textwrap.fill(
                printable(line), width, initial_indent=_INDENT, subsequent_indent=_INDENT + "  "
            )
            for line in lines
        )
        outcome = click.style(check.outcome.value.ljust(len(_INDENT)), _COLOURS[check.outcome])
        click.echo(outcome + text.lstrip())

"""Text for people. Labels, process names and the like are escaped, so they stay plain text."""

import html
import re
import textwrap

_MARKDOWN_SYNTAX = re.compile(r"[^\w ]|_")


def counted(count: float, noun: str, plural: str | None = None) -> str:
    return f"{count:,.0f} {noun if round(count) == 1 else plural or noun + 's'}"


def shortened(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length - 6]} [...]"


def printable(text: str) -> str:
    """Escape control characters, and those that UTF-8 cannot encode."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def paragraph(text: str, width: int | None, lead: str = "", hang: int = 0) -> str:
    """Printable, and wrapped between words if there is a `width`. It stands beside `lead`."""
    if width is None:
        return lead + printable(text)
    wrapper = textwrap.TextWrapper(max(width, 2 * len(lead), 1), lead, " " * (len(lead) + hang))
    wrapper.break_long_words = wrapper.break_on_hyphens = False
    return wrapper.fill(printable(text))


def how_to_view(quoted_logdir: str) -> list[str]:
    """The command comes last and alone, to be copied."""
    return [
        "The report and its charts are in TensorBoard, at http://localhost:6006/#gpumond",
        f"View with: tensorboard --logdir {quoted_logdir}",
    ]


def markdown_literal(text: str) -> str:
    """Markdown that shows `text` as it is. Entities work in tables too, unlike backslashes."""
    return _MARKDOWN_SYNTAX.sub(lambda match: f"&#{ord(match[0])};", printable(text))


def html_literal(text: str) -> str:
    """For the content of an element, not for an attribute."""
    return html.escape(printable(text), quote=False)


def csv_literal(cell: object) -> object:
    """A spreadsheet would run text that looks like a formula."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell

"""The JSON that a Slack webhook takes."""

import html
import json
import re
from collections.abc import Iterable

from gpumond.model.text import printable

# Chat programs find @names, #channels, :emoji:, [links](...) and bare domains in plain text too.
_LINK_BREAKS = re.compile(r"(?<=[@#:.\]\\])(?=\S)")
_ZERO_WIDTH_SPACE = "\u200b"


def slack_json(lines: Iterable[str]) -> bytes:
    return json.dumps({"text": "\n".join(map(_escaped, lines)), "mrkdwn": False}).encode()


def _escaped(line: str) -> str:
    """Text that looks the same, but that cannot become a mention or a link."""
    return html.escape(_LINK_BREAKS.sub(_ZERO_WIDTH_SPACE, printable(line)), quote=False)

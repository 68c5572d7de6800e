"""Where to listen and where to post, as people type them. Each parser raises ValueError."""

import re
from urllib.parse import urlsplit

_OFF = ("", "0", "false", "no", "off", "none")
_LOOPBACK = "127.0.0.1"
_HOST_AND_PORT = re.compile(r"(?:(?:\[([0-9a-f:.]+(?:%[\w.-]+)?)\]|([\w.-]*)):)?([0-9]{1,5})", re.A)


def parse_address(value: object) -> tuple[str, int] | None:
    text = str(value).strip().lower()
    if text in _OFF:
        return None
    match = _HOST_AND_PORT.fullmatch(text)
    if not match or text == "1" or int(match[3]) > 65_535:  # a lone 1 is meant as "on"
        raise ValueError("is not [HOST:]PORT. Write it like 9400, 0.0.0.0:9400 or [::]:9400")
    return match[1] or match[2] or _LOOPBACK, int(match[3])


def parse_url(value: object) -> str | None:
    """The URL is a secret, so no complaint may repeat a part of it."""
    url = str(value).strip()
    if url.lower() in _OFF:
        return None
    if not _is_web_url(url):
        raise ValueError("is not a URL. Write it like https://hooks.slack.com/services/...")
    return url


def _is_web_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        has_address = bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    return has_address and parts.scheme in ("http", "https") and bool(re.fullmatch("[!-~]+", url))

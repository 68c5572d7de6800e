"""Parsers for the values of settings. Each raises ValueError with the end of an error message."""

import re
from urllib.parse import urlsplit

from gpumond.model.parsing import parse_quantity, parse_seconds

_TRUE, _FALSE = ("1", "true", "yes", "on"), ("0", "false", "no", "off")
_OFF = (*_FALSE, "", "none")
_LOOPBACK = "127.0.0.1"
_HOST_AND_PORT = re.compile(r"(?:(?:\[([0-9a-f:.]+(?:%[\w.-]+)?)\]|([\w.-]*)):)?([0-9]{1,5})", re.A)
_SIZES = {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("", 1000), ("b", 1000), ("ib", 1024))
}


def parse_interval(value: object) -> float:
    seconds = _seconds(value, examples="5, 0.5, 500ms or 1m")
    if not 0.1 <= seconds <= 86_400:
        raise ValueError("is out of range. Give an interval from 0.1 s to a day")
    return seconds


def parse_duration(value: object) -> float:
    seconds = _seconds(value, examples="30, 10m or 2h")
    if seconds <= 0:
        raise ValueError("is no time at all. Give more than 0")
    return seconds


def parse_delay(value: object) -> float:
    seconds = _seconds(value, examples="0, 30s or 10m")
    if seconds < 0:
        raise ValueError("is negative. Give 0 or more")
    return seconds


def parse_age(value: object) -> float:
    """Logs are deleted by this, so 90 and 6m, which could mean days and months, are refused."""
    seconds = parse_seconds(value, units=("h", "d", "w"))
    if seconds is None:
        raise ValueError("is not hours, days or weeks. Write it like 12h or 90d")
    if seconds < 3600:
        raise ValueError("is too short. Give at least 1h")
    return seconds


def parse_size(value: object) -> int:
    size = parse_quantity(value, _SIZES)
    if size is None:
        raise ValueError("is not a size with a unit. Write it like 500MB or 10GB")
    if size < 10**6:
        raise ValueError("is too small. Give at least 1MB")
    return int(size)


def parse_percent(value: object) -> float:
    """0.95 could mean 95%, so it is refused."""
    number = str(value).strip().removesuffix("%")
    percent = parse_quantity(number, {"": 1})
    if percent is None:
        raise ValueError("is not a percentage. Write it like 95")
    if percent != 0 and not 1 <= percent <= 100:
        raise ValueError("is out of range. Give 0, or a percentage from 1 to 100")
    return percent


def parse_words(value: object) -> list[str]:
    """From a list, or from text with commas or spaces. "none" is the empty list."""
    text = " ".join(map(str, value)) if isinstance(value, list) else str(value)
    words = text.lower().replace(",", " ").split()
    return [] if words == ["none"] else words


def parse_codes(value: object) -> frozenset[int]:
    words = parse_words(value)
    if not all(re.fullmatch("[0-9]{1,9}", word) for word in words):
        raise ValueError("is not a list of codes. Write it like 13, 31, 43")
    return frozenset(map(int, words))


def parse_switch(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in _TRUE + _FALSE:
        raise ValueError("is neither true nor false")
    return word in _TRUE


def parse_address(value: object) -> tuple[str, int] | None:
    text = str(value).strip().lower()
    if text in _OFF:
        return None
    match = _HOST_AND_PORT.fullmatch(text)
    if not match or text == "1" or int(match[3]) > 65_535:  # a lone 1 is meant as "on"
        raise ValueError("is not [HOST:]PORT. Write it like 9400, 0.0.0.0:9400 or [::]:9400")
    return match[1] or match[2] or _LOOPBACK, int(match[3])


def parse_url(value: object) -> str | None:
    """The URL is a secret, so no error message may quote any of it."""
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


def _seconds(value: object, examples: str) -> float:
    seconds = parse_seconds(value)
    if seconds is None:
        raise ValueError(f"is not a length of time. Write it like {examples}")
    return seconds

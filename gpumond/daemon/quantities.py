"""Times, sizes, switches and lists, as people type them. Each parser raises ValueError."""

import math
import re
from collections.abc import Mapping

_QUANTITY = re.compile(r"([+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[+-]?[0-9]+)?)\s*([a-z]*)")
_LONG_TIMES = {"h": 3600, "d": 86_400, "w": 7 * 86_400}
_TIMES = {"": 1, "ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, **_LONG_TIMES}
_SIZES = {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("", 1000), ("b", 1000), ("ib", 1024))
}
_SWITCHES = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(
    ("0", "false", "no", "off"), False
)


def parse_interval(value: object) -> float:
    seconds = _scaled(value, _TIMES, "is not a length of time. Write it like 5, 0.5, 500ms or 1m")
    if not 0.1 <= seconds <= 86_400:
        raise ValueError("is out of range. Give an interval from 0.1 s to a day")
    return seconds


def parse_duration(value: object) -> float:
    seconds = _scaled(value, _TIMES, "is not a length of time. Write it like 30, 10m or 2h")
    if seconds <= 0:
        raise ValueError("is no time at all. Give more than 0")
    return seconds


def parse_delay(value: object) -> float:
    seconds = _scaled(value, _TIMES, "is not a length of time. Write it like 0, 30s or 10m")
    if seconds < 0:
        raise ValueError("is negative. Give 0 or more")
    return seconds


def parse_age(value: object) -> float:
    """Logs are deleted by this, so 90 and 6m, which could mean days and months, are refused."""
    seconds = _scaled(value, _LONG_TIMES, "is not hours, days or weeks. Write it like 12h or 90d")
    if seconds < 3600:
        raise ValueError("is too short. Give at least 1h")
    return seconds


def parse_size(value: object) -> int:
    size = _scaled(value, _SIZES, "is not a size with a unit. Write it like 500MB or 10GB")
    if size < 10**6:
        raise ValueError("is too small. Give at least 1MB")
    return int(size)


def parse_percent(value: object) -> float:
    """0.95 could mean 95%, so it is refused."""
    number = str(value).strip().removesuffix("%")
    percent = _scaled(number, {"": 1}, "is not a percentage. Write it like 95")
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
    try:
        return _SWITCHES[str(value).strip().lower()]
    except KeyError:
        raise ValueError("is neither true nor false") from None


def _scaled(value: object, units: Mapping[str, float], complaint: str) -> float:
    match = _QUANTITY.fullmatch(str(value).strip().lower())
    if not match or match[2] not in units:
        raise ValueError(complaint)
    amount = float(match[1]) * units[match[2]]
    if not math.isfinite(amount):
        raise ValueError(complaint)
    return amount

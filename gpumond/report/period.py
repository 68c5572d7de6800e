"""A range of time, and parsing one from --since and --until."""

import contextlib
import math
import re
import time
from datetime import date, datetime, timedelta
from typing import NamedTuple

from gpumond.model.errors import SettingError
from gpumond.model.parsing import parse_seconds

_AGO_UNITS = ("s", "m", "min", "h", "d", "w")  # a bare number could be a year or a Unix time
_DAYS_AGO = {"today": 0, "yesterday": 1}
_UNIX_TIME = re.compile(r"@?([0-9]{10}(?:\.[0-9]*)?)")


class Period(NamedTuple):
    """A range of Unix times."""

    since: float = -math.inf
    until: float = math.inf

    @property
    def length_s(self) -> float:
        return max(self.until - self.since, 0.0)

    def within(self, other: "Period") -> "Period":
        return Period(max(self.since, other.since), min(self.until, other.until))

    def meets(self, other: "Period") -> bool:
        return self.since <= other.until and other.since <= self.until


def parse_period(since: str | None, until: str | None) -> Period:
    period = Period(
        -math.inf if since is None else _parse_time("--since", since),
        math.inf if until is None else _parse_time("--until", until),
    )
    if period.since >= period.until:
        raise SettingError(f"--since {since!r} is not before --until {until!r}. Swap them.")
    return period


def _parse_time(flag: str, typed: str) -> float:
    text = typed.strip().lower()
    if text == "now":
        return time.time()
    ago_s = parse_seconds(text.removesuffix(" ago"), _AGO_UNITS)
    if ago_s is not None and not text.startswith("+"):
        return time.time() - abs(ago_s)  # -2h is 2h ago too
    if match := _UNIX_TIME.fullmatch(text):
        return float(match[1])
    if text in _DAYS_AGO:
        text = str(date.today() - timedelta(days=_DAYS_AGO[text]))
    elif re.match("[0-9]{2}:", text):
        text = f"{date.today()} {text}"
    with contextlib.suppress(ValueError, OverflowError, OSError):
        return datetime.fromisoformat(text.upper().replace("Z", "+00:00")).timestamp()
    raise SettingError(
        f"{flag} {typed!r} is not a time. Write it like 2h, 7d, yesterday or '2026-03-01 14:30'."
    )

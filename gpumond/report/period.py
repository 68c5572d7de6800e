"""A range of time or of steps, and parsing them from --since and --until."""

import calendar
import contextlib
import math
import re
import time
from datetime import date, datetime, timedelta
from typing import NamedTuple

from gpumond.model.errors import SettingError
from gpumond.model.parsing import parse_seconds

_AGO_UNITS = ("s", "sec", "m", "min", "h", "d", "w")
_MONTHS_IN = {"month": 1, "year": 12}
_DAYS_AGO = {"": 0, "today": 0, "yesterday": 1}
_WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_UNIX_TIME = re.compile(r"@?([0-9]{10}(?:\.[0-9]*)?)")
_DAY_AND_CLOCK = re.compile(r"(?:(.*?)(?: at | |t))?([0-9]{1,2})(:[0-9:.,+z-]+)? ?([ap]m)?")
_STEP = re.compile(r"(step[ :=]*)?([0-9]{1,15}|[0-9]{1,3}(?:[,_][0-9]{3}){1,4})")
_UNIX_DIGITS = 10
_BARE_DATE = re.compile(r"([1-9][0-9]{3})(0[1-9]|1[0-2])(0[1-9]|[12][0-9]|3[01])")
_DATE = re.compile(r"([0-9]{4})[-/]([0-9]{1,2})[-/]([0-9]{1,2})")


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


class StepRange(NamedTuple):
    """Both ends are in it."""

    first: float = -math.inf
    last: float = math.inf


def parse_steps(since: str | None, until: str | None) -> StepRange:
    """An end that is a time stays open."""
    first, last = _step(since), _step(until)
    steps = StepRange(-math.inf if first is None else first, math.inf if last is None else last)
    if steps.first > steps.last:
        raise SettingError(f"--since {since!r} is not before --until {until!r}. Swap them.")
    return steps


def _step(typed: str | None) -> int | None:
    """A bare number is a step, unless it is a Unix time or a date such as 20260301."""
    text = (typed or "").strip().lower()
    match = _STEP.fullmatch(text)
    if not match or _BARE_DATE.fullmatch(text) or (text.isdigit() and len(text) >= _UNIX_DIGITS):
        return None
    return int(match[2].replace(",", ""))


def parse_period(since: str | None, until: str | None) -> Period:
    """An end that is a step stays open."""
    period = Period()
    if since is not None and _step(since) is None:
        period = period._replace(since=_parse_time("--since", since))
    if until is not None and _step(until) is None:
        period = period._replace(until=_parse_time("--until", until))
    if period.since >= period.until:
        raise SettingError(f"--since {since!r} is not before --until {until!r}. Swap them.")
    return period


def _parse_time(flag: str, typed: str) -> float:
    text = " ".join(typed.lower().split())
    if re.search(r"[0-9]\s*M\b", typed):
        raise SettingError(
            f"{flag} {typed!r} could be minutes or months. Write it like 3min or '3 months'."
        )
    for parse in (_time_ago, _unix_time, _day_and_clock, _iso_time):
        with contextlib.suppress(ValueError, OverflowError, OSError):
            if (unix_time := parse(text)) is not None:
                return unix_time
    raise SettingError(
        f"{flag} {typed!r} is not a time or a step. "
        "Write it like 2h, 7d, yesterday, '2026-03-01 14:30' or 'step 500'."
    )


def _time_ago(text: str) -> float | None:
    """Such as 2h, -2h, "3 days ago" or "last week", which as for date(1) is a week ago."""
    if text == "now":
        return time.time()
    length = re.sub(r"^(last|past|an?) (?=[a-z])", "1 ", text)
    length = re.sub(r"^(last|past) ", "", length)
    length = length.removesuffix(" ago").removeprefix("-")
    if match := re.fullmatch(r"([0-9]+) ?(month|year)s?", length):
        return _months_ago(int(match[1]) * _MONTHS_IN[match[2]])
    ago_s = parse_seconds(length, _AGO_UNITS)
    if ago_s is None or length.startswith(("+", "-")):
        return None
    return time.time() - ago_s


def _months_ago(months: int) -> float:
    now = datetime.fromtimestamp(time.time())
    year, month = divmod(12 * now.year + now.month - 1 - months, 12)
    _, last_day = calendar.monthrange(year, month + 1)
    return now.replace(year, month + 1, min(now.day, last_day)).timestamp()


def _unix_time(text: str) -> float | None:
    match = _UNIX_TIME.fullmatch(text)
    return float(match[1]) if match else None


def _day_and_clock(text: str) -> float | None:
    """A day, a time of today, or both: "monday", "9:30", "yesterday 5pm"."""
    match = _DAY_AND_CLOCK.fullmatch(text)
    if not match or not (match[3] or match[4]):
        return _iso_time(str(_day(text))) if text else None
    day, hour, rest, half = match[1] or "", int(match[2]), match[3] or ":00", match[4]
    if half:
        hour = datetime.strptime(str(hour), "%I").hour + 12 * (half == "pm")
    return _iso_time(f"{_day(day)} {hour:02}{rest}")


def _day(text: str) -> date:
    today = date.fromtimestamp(time.time())
    if text in _DAYS_AGO:
        return today - timedelta(days=_DAYS_AGO[text])
    if match := _DATE.fullmatch(text) or _BARE_DATE.fullmatch(text):
        return date(*map(int, match.groups()))
    days_ago = (today.weekday() - _WEEKDAYS.index(text.removeprefix("last "))) % 7
    if days_ago == 0 and text.startswith("last "):
        days_ago = 7
    return today - timedelta(days=days_ago)


def _iso_time(text: str) -> float:
    return datetime.fromisoformat(text.upper().replace("Z", "+00:00")).timestamp()

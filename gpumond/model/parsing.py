"""Parsing a number with a unit, such as 500ms or 10GB, and a dataclass from its JSON."""

import math
import re
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

T = TypeVar("T")

_QUANTITY = re.compile(r"([+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[+-]?[0-9]+)?)\s*([a-z]*)")
_SECONDS_IN = {"": 1, "ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60}
_SECONDS_IN |= {"h": 3600, "d": 86_400, "w": 7 * 86_400}
_UNIT_WORDS = {"second": "s", "minute": "min", "hour": "h", "hr": "h", "day": "d", "week": "w"}
_UNIT_WORDS |= {"sec": "sec", "min": "min"}


def parse_seconds(value: object, units: Collection[str] = _SECONDS_IN) -> float | None:
    """A duration in one of `units`, or None. The unit "" lets a bare number mean seconds."""
    if str(value).rstrip().endswith("M"):  # to many programs, and people, that is months
        return None
    factors = {unit: _SECONDS_IN[unit] for unit in units}
    for word, unit in _UNIT_WORDS.items():
        if unit in units:
            factors[word] = factors[f"{word}s"] = _SECONDS_IN[unit]
    return parse_quantity(value, factors)


def parse_quantity(value: object, factors: Mapping[str, float]) -> float | None:
    match = _QUANTITY.fullmatch(str(value).strip().lower())
    if not match or match[2] not in factors:
        return None
    amount = float(match[1]) * factors[match[2]]
    return amount if math.isfinite(amount) else None


def from_fields(kind: type[T], data: Mapping[str, Any], **parts: object) -> T:
    """The dataclass `kind`, with `parts` in place of what `data` has. Unknown keys are ignored."""
    names = data.keys() & vars(kind)["__dataclass_fields__"]
    return kind(**{name: data[name] for name in names} | parts)

"""A record's fields as the types that a dataclass declares. Anyone may have written it."""

import dataclasses
import functools
import math
import types
import typing
from collections.abc import Mapping
from typing import Any, Literal

_hints = functools.cache(typing.get_type_hints)


def typed(kind: Any, value: Any) -> Any:
    """Raises TypeError if `value` does not fit."""
    if kind is float and type(value) in (int, float) and abs(value) < math.ldexp(1, 64):
        return float(value)
    if kind is not float and type(value) is kind:
        return value
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):  # each is some type or None
        return None if value is None else typed(parts[0], value)
    if origin is Literal:  # a later version may have more words
        return typed(str, value)
    if origin is tuple and isinstance(value, list):
        if parts[-1] is ...:
            return tuple(typed(parts[0], each) for each in value)
        return tuple(typed(part, value[index]) for index, part in enumerate(parts))
    if origin is Mapping and isinstance(value, Mapping):
        return {typed(parts[0], key): typed(parts[1], each) for key, each in value.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, Mapping):
        hints = _hints(kind)
        return kind(**{name: typed(hints[name], value[name]) for name in hints.keys() & value})
    raise TypeError(f"a {type(value).__name__} is no {kind}")

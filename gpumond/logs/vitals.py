"""Heartbeats, stacks and failures as records, and back. docs/log-format.md defines them."""

import dataclasses
import functools
import math
import types
import typing
from collections.abc import Mapping
from typing import Any, Literal

from gpumond.logs.entries import Record
from gpumond.model.heartbeats import Exits, Failure, HangEnded, Heartbeat, Stacks, Vital

KINDS: dict[str, type] = {
    "heartbeat": Heartbeat,
    "stacks": Stacks,
    "hang_ended": HangEnded,
    "failure": Failure,
    "exits": Exits,
}
_NAMES = {kind: name for name, kind in KINDS.items()}


def encode(value: Vital) -> Record:
    return Record(_NAMES[type(value)], _plain(value))


def decode(record: Record) -> Vital:
    """Raises TypeError if a field has the wrong type."""
    return typing.cast(Vital, typed(KINDS[record.kind], record.data))


def _plain(value: Any) -> Any:
    """Fields that have their defaults are left out, since a run writes heartbeats all day."""
    if dataclasses.is_dataclass(value):
        fields = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
        return {field.name: _plain(each) for field, each in fields if each != field.default}
    if isinstance(value, tuple):
        return [_plain(each) for each in value]
    return value


_hints = functools.cache(typing.get_type_hints)


def typed(kind: Any, value: Any) -> Any:
    """The JSON `value` as that type. Raises TypeError if it is of another."""
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):  # each is some type or None
        return None if value is None else typed(parts[0], value)
    if origin is Literal:  # a later version may have more words
        return typed(str, value)
    if origin is tuple and isinstance(value, list):
        if parts[-1] is ...:
            return tuple(typed(parts[0], each) for each in value)
        return tuple(typed(part, value[index]) for index, part in enumerate(parts))
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, Mapping):
        hints = _hints(kind)
        return kind(**{name: typed(hints[name], value[name]) for name in hints.keys() & value})
    if kind is float and type(value) in (int, float) and abs(value) < math.ldexp(1, 64):
        return float(value)
    if kind is not float and type(value) is kind:
        return value
    raise TypeError(f"a {type(value).__name__} is no {kind}")

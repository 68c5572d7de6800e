"""Heartbeats, stacks and failures as records, and back. docs/log-format.md defines them."""

import dataclasses
import typing
from typing import Any

from gpumond.logs.entries import Record
from gpumond.logs.records.typed import typed
from gpumond.model.health.heartbeats import Exits, Failure, HangEnded, Heartbeat, Stacks, Vital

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

"""TensorBoard's Event messages as entries again."""

import functools
import json
import struct
import zlib
from typing import Any

import orjson
from google.protobuf.message import DecodeError
from tensorboard.compat.proto import event_pb2, summary_pb2

from gpumond.logs.entries import Entry, Record
from gpumond.logs.events import RECORD_PREFIX

_MAX_RECORD_BYTES = 64 << 20
_WALL_TIME = struct.Struct("<xd")
_WALL_TIME_KEY = 0x09


def wall_time_of(payload: bytes) -> float | None:
    """An Event's time, at a tenth of the cost of decoding it. It is the first field."""
    has_time = len(payload) >= _WALL_TIME.size and payload[0] == _WALL_TIME_KEY
    return _WALL_TIME.unpack_from(payload)[0] if has_time else None


def may_hold(payload: bytes, kind: str) -> bool:
    """False if an Event surely has no record of this kind."""
    return (RECORD_PREFIX + kind).encode() in payload


class _Pattern:
    """The bytes of a Summary that begins with these scalars, with holes for their values.

    An entry mostly has the tags of the one before, and this reads them ten times as fast.
    """

    def __init__(self, tags: tuple[str, ...]) -> None:
        self._tags = tags
        summaries = (summary_pb2.Summary(value=[{"tag": tag, "simple_value": 0}]) for tag in tags)
        self._between = tuple(summary.SerializeToString()[:-4] for summary in summaries)
        self._struct = struct.Struct("<" + "".join(f"{len(part)}sf" for part in self._between))

    def scalars_of(self, summary: bytes) -> dict[str, float]:
        """Empty unless it fits."""
        fields = self._struct.unpack_from(summary) if len(summary) >= self._struct.size else ()
        fits = fields[::2] == self._between
        return dict(zip(self._tags, fields[1::2], strict=True)) if fits else {}


_pattern_of = functools.lru_cache(maxsize=64)(_Pattern)


class FileDecoder:
    def __init__(self) -> None:
        self._patterns: dict[int, _Pattern] = {}  # by the number of values in an entry

    def decode(self, payload: bytes) -> Entry | None:
        """The scalars and records of an Event, or None if it has no summary. Raises ValueError."""
        if (event := _with_summary(payload)) is None:
            return None
        values, records = event.summary.value, []
        pattern = self._patterns.get(len(values))
        scalars = pattern.scalars_of(event.summary.SerializeToString()) if pattern else {}
        matched = len(scalars)
        for value in values[matched:]:
            if value.HasField("simple_value"):
                scalars[value.tag] = value.simple_value
            elif record := _record(value):
                records.append(record)
        if len(scalars) > matched:
            self._patterns[len(values)] = _pattern_of(tuple(scalars))
        return Entry(event.step, event.wall_time, scalars, records)


def decode_records(payload: bytes) -> Entry | None:
    """The same without the scalars, which come first and so need not be looked at."""
    if (event := _with_summary(payload)) is None:
        return None
    records = []
    for value in reversed(event.summary.value):
        if value.HasField("simple_value"):
            break
        if record := _record(value):
            records.append(record)
    return Entry(event.step, event.wall_time, {}, records[::-1])


def _with_summary(payload: bytes) -> Any:
    try:
        event = event_pb2.Event.FromString(payload)
    except DecodeError as error:
        raise ValueError("not an Event") from error
    return event if event.HasField("summary") else None


def _record(value: Any) -> Record | None:
    tag = value.tag
    if tag.startswith(RECORD_PREFIX) and (strings := value.tensor.string_val):
        return Record(tag.removeprefix(RECORD_PREFIX), _unpack(strings[0]))
    return None


def _parse(content: bytes) -> Any:
    """orjson is four times as fast, but refuses the escapes of a name that was not UTF-8."""
    try:
        return orjson.loads(content)
    except orjson.JSONDecodeError:
        return json.loads(content.decode())


def _unpack(content: bytes) -> dict[str, Any]:
    try:
        if not content.startswith(b"{"):
            content = zlib.decompressobj().decompress(content, _MAX_RECORD_BYTES)
        data = _parse(content)
    except (zlib.error, ValueError, RecursionError) as error:
        raise ValueError("a record is not JSON") from error
    if not isinstance(data, dict):
        raise ValueError("a record is not a JSON object")
    return data

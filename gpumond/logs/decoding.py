"""TensorBoard's Event messages as entries again."""

import json
import zlib
from typing import Any

from google.protobuf.message import DecodeError
from tensorboard.compat.proto import event_pb2

from gpumond.logs.entries import Entry, Record
from gpumond.logs.events import RECORD_PREFIX

_MAX_RECORD_BYTES = 64 << 20


def parse_event(payload: bytes) -> Any:
    """Raises ValueError."""
    try:
        return event_pb2.Event.FromString(payload)
    except DecodeError as error:
        raise ValueError("not an Event") from error


def decode(event: Any, *, with_scalars: bool = True) -> Entry:
    """The scalars and records of an Event. Raises ValueError."""
    records = [Record(kind, _unpack(content)) for kind, content in packed_records(event)]
    scalars = {}
    if with_scalars:
        scalars = {v.tag: v.simple_value for v in event.summary.value if v.HasField("simple_value")}
    return Entry(event.step, event.wall_time, scalars, records)


def packed_records(event: Any) -> list[tuple[str, bytes]]:
    """The kind and the content of each record of an Event. They come after its scalars."""
    found = []
    for value in reversed(event.summary.value):
        if value.HasField("simple_value"):
            break
        if (tag := value.tag).startswith(RECORD_PREFIX) and (strings := value.tensor.string_val):
            found.append((tag.removeprefix(RECORD_PREFIX), strings[0]))
    return found[::-1]


def _unpack(content: bytes) -> dict[str, Any]:
    try:
        if not content.startswith(b"{"):
            content = zlib.decompressobj().decompress(content, _MAX_RECORD_BYTES)
        # Stricter parsers refuse the lone surrogates that stand for a name that was not UTF-8.
        data = json.loads(content.decode())
    except (zlib.error, ValueError, RecursionError) as error:
        raise ValueError("a record is not JSON") from error
    if not isinstance(data, dict):
        raise ValueError("a record is not a JSON object")
    return data

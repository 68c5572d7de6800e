"""Entries as TensorBoard's Event messages."""

import dataclasses
import json
import re
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from tensorboard.compat.proto import event_pb2, summary_pb2, types_pb2
from tensorboard.plugins.custom_scalar import layout_pb2

from gpumond.logs.entries import Entry, Header, Layout, Note, Record, Text
from gpumond.logs.framing import frame

Describe = Callable[[str], str]
"""Gives the description that TensorBoard shows for a scalar's tag, or an empty string."""

HEADER_KIND = "header"
RECORD_PREFIX = "gpumond/"
_LAYOUT_TAG = "custom_scalars__config__"
_COMPRESS_ABOVE_BYTES = 200
_MAX_INFLATED_MIB = 8  # of an entry's records together. Parsed, JSON takes ten times as much


class OversizedError(ValueError):
    """An entry's records are larger than readers take."""


class FileEncoder:
    """The encoder of one file. It writes each tag's metadata, and each standing note, once."""

    def __init__(self, describe: Describe) -> None:
        self._describe = describe
        self._tags: set[str] = set()
        self._standing: Sequence[Note] = ()

    def opening(self, header: Header, first: Entry) -> bytes:
        version = event_pb2.Event(wall_time=first.wall_time, file_version="brain.Event:2")
        fields = {k: v for k, v in dataclasses.asdict(header).items() if v is not None}
        entry = Entry(first.step, first.wall_time, notes=[Record(HEADER_KIND, fields)])
        return frame(version.SerializeToString()) + self.encode(entry)

    def encode(self, entry: Entry) -> bytes:
        event = event_pb2.Event(wall_time=entry.wall_time, step=entry.step)
        add_value = event.summary.value.add
        for tag, scalar in entry.scalars.items():
            value = add_value(tag=tag, simple_value=scalar)
            if tag not in self._tags:
                self._add_metadata(value, "scalars", summary_pb2.DATA_CLASS_SCALAR)
                value.metadata.summary_description = self._describe(tag)
        for note in (*self._changed(entry.standing), *entry.notes):
            self._fill(add_value(), note)
        return frame(event.SerializeToString())

    def _changed(self, standing: Sequence[Note]) -> list[Note]:
        before, self._standing = self._standing, standing
        return [] if standing is before else [note for note in standing if note not in before]

    def _fill(self, value: Any, note: Note) -> None:
        data_class = summary_pb2.DATA_CLASS_TENSOR
        if isinstance(note, Record):
            # With no data class, TensorBoard neither shows a value nor keeps it in memory.
            plugin, data_class = "gpumond", summary_pb2.DATA_CLASS_UNKNOWN
            value.tag, content = RECORD_PREFIX + note.kind, _pack(note.data)
        elif isinstance(note, Text):
            plugin = "text"
            value.tag, content = note.tag, note.markdown.encode(errors="replace")
        else:
            plugin = "custom_scalars"
            value.tag, content = _LAYOUT_TAG, _layout_message(note)
        value.tensor.dtype = types_pb2.DT_STRING
        value.tensor.string_val.append(content)
        if value.tag not in self._tags:
            self._add_metadata(value, plugin, data_class)

    def _add_metadata(self, value: Any, plugin: str, data_class: int) -> None:
        self._tags.add(value.tag)
        value.metadata.plugin_data.plugin_name = plugin
        value.metadata.data_class = data_class


def _pack(data: Mapping[str, Any]) -> bytes:
    text = json.dumps(data, separators=(",", ":")).encode()
    return zlib.compress(text) if len(text) > _COMPRESS_ABOVE_BYTES else text


def unpack(packed: Iterable[tuple[str, bytes]], most_mib: int = _MAX_INFLATED_MIB) -> list[Record]:
    """An entry's records, from the kind and the content of each. Raises for a malformed one."""
    records, room = [], most_mib << 20
    for kind, content in packed:
        if not content.startswith(b"{"):
            content = zlib.decompressobj().decompress(content, room + 1)
        room -= len(content)
        if room < 0:
            raise OversizedError(f"its records inflate past the limit of {most_mib} MiB")
        # Stricter parsers refuse the lone surrogates that stand for a name that was not UTF-8.
        if not isinstance(data := json.loads(content.decode()), dict):
            raise ValueError("A record is not a JSON object.")
        records.append(Record(kind, data))
    return records


def _layout_message(layout: Layout) -> bytes:
    message = layout_pb2.Layout()
    for section, charts in layout.sections.items():
        category = message.category.add(title=section)
        for title, tags in charts.items():
            category.chart.add(title=title).multiline.tag.extend(f"^{re.escape(t)}$" for t in tags)
    return bytes(message.SerializeToString())

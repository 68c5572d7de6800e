"""TFRecord framing: a length, its checksum, the payload, its checksum."""

import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

import google_crc32c

_LENGTH = struct.Struct("<Q")
_CHECKSUM = struct.Struct("<I")
_HEAD = struct.Struct("<QI")
_MAX_PAYLOAD_BYTES = 2**32 - 1
_CHUNK_BYTES = 1 << 20
# Finds the next place worth a checksum: a length that is above zero and fits 32 bits.
_PLAUSIBLE_LENGTH = re.compile(rb"(?!\0{4}).{4}\0{4}", re.DOTALL)


@dataclass(frozen=True)
class Skipped:
    """A stretch of a file that could not be read."""

    offset: int
    size: int
    reason: str


def frame(payload: bytes) -> bytes:
    length = _LENGTH.pack(len(payload))
    return b"".join(
        (length, _CHECKSUM.pack(_checksum(length)), payload, _CHECKSUM.pack(_checksum(payload)))
    )


def unframe(file: BinaryIO) -> Iterator[tuple[int, bytes] | Skipped]:
    """Yield the offset and payload of each intact record from here on, and what lies between."""
    offset = file.tell()
    end = file.seek(0, 2)
    while offset < end:
        payload = _payload_at(file, offset, end)
        if payload is not None:
            yield offset, payload
            offset += _HEAD.size + len(payload) + _CHECKSUM.size
        else:
            resume = _next_intact(file, offset + 1, end)
            reason = "damaged" if resume < end else "cut short or damaged"
            yield Skipped(offset, resume - offset, reason)
            offset = resume


def _checksum(data: bytes) -> int:
    crc: int = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _payload_at(file: BinaryIO, offset: int, end: int) -> bytes | None:
    file.seek(offset)
    head = file.read(_HEAD.size)
    if len(head) < _HEAD.size:
        return None
    length, checksum = _HEAD.unpack(head)
    room = min(end - offset - _HEAD.size - _CHECKSUM.size, _MAX_PAYLOAD_BYTES)
    if length > room or checksum != _checksum(head[: _LENGTH.size]):
        return None
    payload = file.read(length)
    return payload if file.read(_CHECKSUM.size) == _CHECKSUM.pack(_checksum(payload)) else None


def _next_intact(file: BinaryIO, offset: int, end: int) -> int:
    for start in range(offset, end, _CHUNK_BYTES):
        file.seek(start)
        chunk = file.read(_CHUNK_BYTES + _LENGTH.size - 1)
        position = 0
        while match := _PLAUSIBLE_LENGTH.search(chunk, position):
            if _payload_at(file, start + match.start(), end) is not None:
                return start + match.start()
            position = match.start() + 1
    return end

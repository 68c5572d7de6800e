"""What the two ends of a rank's event file say. The cost is bounded, whatever the file holds."""

import contextlib
import io
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from google.protobuf.message import DecodeError
from tensorboard.compat.proto import event_pb2

from gpumond.logs.entries import FORMAT_VERSION
from gpumond.logs.events import HEADER_KIND, unpack
from gpumond.logs.framing import Skipped, unframe
from gpumond.logs.reader import packed_records
from gpumond.logs.records.typed import typed
from gpumond.model.health.heartbeats import Heartbeat, Pace

_WINDOWS_BYTES = (4 << 10, 64 << 10, 1 << 20)  # each is tried if the one before is too small
_REREADS = 8
_MOST_READS = 4096  # a record takes three, and a large window is for large records
_BEAT_WITHIN_S = 60.0  # a run with no heartbeat in so long has none
_RECORD_MIB = 1
_LONGEST_TEXT = 200
_LONGEST_LIST = 8
_MOST_RANKS = 1 << 16
_MALFORMED = (DecodeError, zlib.error, ValueError, TypeError, LookupError, RecursionError)


@dataclass(frozen=True)
class Writer:
    """The process that writes a file, from its header."""

    format: int
    role: str
    host: str
    pid: int
    job: str = "unnamed"
    rank: int = 0
    world_size: int = 1
    gpu_uuid: str | None = None


@dataclass(frozen=True)
class Origin:
    """The part of a `launch` record that tells one job from another."""

    launch: str
    part: int
    process_began: float
    rendezvous: str | None = None


@dataclass(frozen=True)
class Tail:
    heard_at: float
    heartbeat: Heartbeat  # brought up to date by any later point
    has_beaten: bool  # only one of a process's runs has the heartbeats
    has_ended: bool


class _TangledError(ValueError):
    """Finding intact records among the damage takes too long."""


class _Window(io.BytesIO):
    """A part of a file that can be read only a few times over."""

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self._left_bytes = _REREADS * len(data)
        self._left_reads = _MOST_READS

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(size)
        self._left_bytes -= len(data)
        self._left_reads -= 1
        if self._left_bytes < 0 or self._left_reads < 0:
            raise _TangledError
        return data


def read_writer(descriptor: int) -> Writer | None:
    """None unless it is a rank's file, in a format that we know."""
    with contextlib.suppress(*_MALFORMED):
        if fields := _first_record(descriptor, HEADER_KIND, _WINDOWS_BYTES[:1]):
            writer: Writer = typed(Writer, _clipped(fields))
            is_sound = 0 <= writer.rank < _MOST_RANKS and 0 < writer.world_size <= _MOST_RANKS
            if is_sound and writer.role == "job" and writer.format <= FORMAT_VERSION:
                return writer
    return None


def read_pid(descriptor: int) -> int | None:
    """At half the cost of `read_writer`, for the thousands of jobs that are over."""
    with contextlib.suppress(*_MALFORMED):
        fields = _first_record(descriptor, HEADER_KIND, _WINDOWS_BYTES[:1])
        if fields and isinstance(pid := fields["pid"], int):
            return pid
    return None


def read_origin(descriptor: int) -> Origin | None:
    with contextlib.suppress(*_MALFORMED):
        if fields := _first_record(descriptor, "launch", _WINDOWS_BYTES):
            origin: Origin = typed(Origin, _clipped(fields))
            return origin
    return None


def read_tail(descriptor: int, size: int) -> Tail | None:
    tail = None
    for length in _WINDOWS_BYTES:
        start = max(size - length, 0)
        try:
            payloads = list(_payloads(os.pread(descriptor, length, start)))
        except _TangledError:  # what came before the tangle is not the last that was logged
            break
        tail = _tail_of(reversed(payloads))
        if start == 0 or (tail and (tail.has_beaten or tail.has_ended)):
            break
        if tail and length > _WINDOWS_BYTES[0] and _span_s(payloads) > _BEAT_WITHIN_S:
            break
    return tail


def _span_s(payloads: list[bytes]) -> float:
    with contextlib.suppress(DecodeError):
        first, last = (event_pb2.Event.FromString(payloads[index]) for index in (0, -1))
        return float(last.wall_time - first.wall_time)
    return 0.0


def _first_record(descriptor: int, kind: str, windows: Iterable[int]) -> Mapping[str, Any] | None:
    """It is in one of the first three Events: the version, the header and the first entry."""
    for length in windows:
        for number, payload in enumerate(_payloads(os.pread(descriptor, length, 0))):
            records = dict(packed_records(event_pb2.Event.FromString(payload)))
            if kind in records:
                return _fields(kind, records[kind])
            if number == 2:
                return None
    return None


def _payloads(data: bytes) -> Iterator[bytes]:
    return (item[1] for item in unframe(_Window(data)) if not isinstance(item, Skipped))


def _tail_of(newest_first: Iterable[bytes]) -> Tail | None:
    """It goes back to the last heartbeat, or to an ending that nothing follows."""
    heard_at: float | None = None
    stepped: Heartbeat | None = None
    for payload in newest_first:
        with contextlib.suppress(*_MALFORMED):
            event = event_pb2.Event.FromString(payload)
            records, wall_time = dict(packed_records(event)), typed(float, event.wall_time)
            if "ending" in records and heard_at is None:
                return Tail(wall_time, Heartbeat(event.step), has_beaten=False, has_ended=True)
            if "heartbeat" in records:
                beat = typed(Heartbeat, _clipped(_fields("heartbeat", records["heartbeat"])))
                if stepped is None or not _has_gone_on(beat, stepped):
                    return Tail(wall_time, beat, has_beaten=True, has_ended=False)
                pace = beat.pace or stepped.pace
                beat = replace(beat, step=stepped.step, quiet_s=0.0, pace=pace, stand=None)
                return Tail(heard_at or wall_time, beat, has_beaten=True, has_ended=False)
            if "point" in records:
                heard_at = heard_at or wall_time
                stepped = stepped or _steps_of(_fields("point", records["point"]))
    if heard_at is None:
        return None
    return Tail(heard_at, stepped or Heartbeat(), has_beaten=False, has_ended=False)


def _has_gone_on(beat: Heartbeat, stepped: Heartbeat) -> bool:
    """A point may also come late, with steps from before the heartbeat."""
    return (stepped.step or 0) > (beat.step or 0)


def _steps_of(point: Mapping[str, Any]) -> Heartbeat | None:
    """What a heartbeat would have said at the point's end."""
    if "steps" not in point:
        return None
    _, last, count, began, ended = _clipped(point["steps"])[:5]
    step_ms = 1000 * (typed(float, ended) - typed(float, began)) / max(typed(int, count), 1)
    return Heartbeat(typed(int, last) + 1, pace=Pace(step_ms))


def _fields(kind: str, content: bytes) -> Mapping[str, Any]:
    return unpack([(kind, content)], _RECORD_MIB)[0].data


def _clipped(value: Any) -> Any:
    """Long text keeps its end, which of a path is the file's name."""
    if isinstance(value, str):
        return value[-_LONGEST_TEXT:]
    if isinstance(value, list):
        return [_clipped(each) for each in value[:_LONGEST_LIST]]
    if isinstance(value, dict):
        return {name: _clipped(each) for name, each in value.items()}
    if isinstance(value, int) and value.bit_length() > 63:
        raise ValueError("A number is too large.")
    return value

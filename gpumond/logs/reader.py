"""Reading event files back, in constant memory, past any damage."""

import contextlib
import math
import os
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from tensorboard.compat.proto import event_pb2

from gpumond.logs import layout
from gpumond.logs.entries import FORMAT_VERSION, Entry, Header
from gpumond.logs.events import HEADER_KIND, RECORD_PREFIX, OversizedError, unpack
from gpumond.logs.framing import Skipped, unframe
from gpumond.model.errors import GpumondError
from gpumond.model.metrics.catalogue import FIRST_SCREEN
from gpumond.model.parsing import from_fields

OnSkip = Callable[[Path, Skipped], None]

_TAIL_BYTES = 1 << 13


class NewerFormatError(GpumondError):
    """A file was written in a format that this version does not know."""


def _ignore(path: Path, skipped: Skipped) -> None:
    pass


def find_runs(logdir: Path) -> list[Path]:
    """Every directory at or below `logdir` that holds our event files."""
    walk = os.walk(logdir)
    return sorted(Path(root) for root, _, names in walk if any(map(layout.is_event_file, names)))


def read_header(path: Path) -> Header | None:
    """The header of a file; None if it is damaged or not ours."""
    first = next(read_between(path), None)
    for fields in first.records(HEADER_KIND) if first else ():
        version = fields.get("format")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise NewerFormatError(f"{path} is in log format {version}. Upgrade gpumond.")
        if {"format", "role", "host"} <= fields.keys():
            return from_fields(Header, fields)
    return None


def read_file(path: Path, on_skip: OnSkip = _ignore) -> Iterator[Entry]:
    """Every intact entry after the header. Of an entry's notes, the records come back."""
    read_header(path)  # refuses a newer format
    entries = read_between(path, on_skip=on_skip)
    return (entry for entry in entries if not entry.records(HEADER_KIND))


def read_run(directory: Path, on_skip: OnSkip = _ignore) -> Iterator[Entry]:
    for path in layout.event_files(directory):
        yield from read_file(path, on_skip)


def read_between(
    path: Path,
    since: float = -math.inf,
    until: float = math.inf,
    on_skip: OnSkip = _ignore,
    on_read: Callable[[int], None] | None = None,
    with_scalars: bool = True,
    start: int = 0,
) -> Iterator[Entry]:
    """The entries of a period, and the earlier ones that say whose a process is.

    It reads from byte `start` on, and tells `on_read` how many more bytes it has passed.
    """
    with path.open("rb") as file:
        file.seek(start)
        for item in unframe(file):
            if isinstance(item, Skipped):
                on_skip(path, item)
                continue
            offset, payload = item
            if on_read:
                on_read(len(payload))
            try:
                event = event_pb2.Event.FromString(payload)
                packed = packed_records(event)
                is_wanted = event.wall_time >= since or "process" in dict(packed)
                if event.HasField("summary") and is_wanted and event.wall_time <= until:
                    scalars = _scalars(event) if with_scalars else {}
                    yield Entry(event.step, event.wall_time, scalars, unpack(packed))
            except DecodeError:
                on_skip(path, Skipped(offset, len(payload), "not an Event"))
            except OversizedError as error:
                on_skip(path, Skipped(offset, len(payload), str(error)))
            except (zlib.error, ValueError, RecursionError):
                on_skip(path, Skipped(offset, len(payload), "a record is not a JSON object"))


def _scalars(event: Any) -> dict[str, float]:
    """Without the copies for TensorBoard's first screen."""
    scalars = {}
    for value in event.summary.value:
        tag, number = value.tag, value.simple_value
        is_scalar = number != 0.0 or value.HasField("simple_value")  # which is slow to ask
        if is_scalar and not tag.startswith(FIRST_SCREEN):
            scalars[tag] = number
    return scalars


def packed_records(event: Any) -> list[tuple[str, bytes]]:
    """The kind and the content of each record of an Event. They come after its scalars."""
    found = []
    for value in reversed(event.summary.value):
        if value.HasField("simple_value"):
            break
        if (tag := value.tag).startswith(RECORD_PREFIX) and (strings := value.tensor.string_val):
            found.append((tag.removeprefix(RECORD_PREFIX), strings[0]))
    return found[::-1]


def last_entry(directory: Path) -> Entry | None:
    return next(filter(None, map(last_in_file, reversed(layout.event_files(directory)))), None)


def last_in_file(path: Path) -> Entry | None:
    """The newest intact entry, found by reading as little of the file's end as will do."""
    start, tail_bytes = path.stat().st_size, _TAIL_BYTES
    while start > 0:
        start, tail_bytes = max(0, start - tail_bytes), tail_bytes * 4
        if entries := deque(read_between(path, start=start), maxlen=1):
            return entries[-1]
    return None


def last_gpu_uuids(logdir: Path) -> dict[int, str]:
    """The card that each of the daemon's GPU directories last held, the most recent last."""
    found = []
    for index, directory in layout.gpu_runs(logdir).items():
        if not isinstance(index, int):  # a MIG instance's run never holds another
            continue
        for path in reversed(layout.event_files(directory)):
            with contextlib.suppress(OSError, NewerFormatError):
                if (header := read_header(path)) and header.gpu_uuid:
                    found.append((path.name, index, header.gpu_uuid))
                    break
    return {index: uuid for _, index, uuid in sorted(found)}


def gpu_numbers(logdir: Path) -> dict[str, int]:
    """The number that the daemon last gave to each GPU of this log directory, by UUID."""
    return {uuid: index for index, uuid in last_gpu_uuids(logdir).items()}

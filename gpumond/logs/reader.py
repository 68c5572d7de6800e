"""Reading event files back, in constant memory, past any damage."""

import contextlib
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from gpumond.logs import layout
from gpumond.logs.decoding import decode, packed_records, parse_event
from gpumond.logs.entries import FORMAT_VERSION, Entry, Header, known_fields
from gpumond.logs.events import HEADER_KIND
from gpumond.logs.framing import Skipped, unframe
from gpumond.model.errors import GpumondError

OnSkip = Callable[[Path, Skipped], None]

_TAIL_BYTES = 1 << 16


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
            return Header(**known_fields(Header, fields))
    return None


def read_file(path: Path, on_skip: OnSkip = _ignore) -> Iterator[Entry]:
    """Every intact entry after the header. Of an entry's notes, the records come back."""
    read_header(path)  # refuses a newer format
    entries = read_between(path, on_skip=on_skip)
    return (entry for entry in entries if not entry.records(HEADER_KIND))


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
                event = parse_event(payload)
                if event.HasField("summary") and _is_wanted(event, since, until):
                    yield decode(event, with_scalars=with_scalars)
            except ValueError as error:
                on_skip(path, Skipped(offset, len(payload), str(error)))


def _is_wanted(event: Any, since: float, until: float) -> bool:
    if event.wall_time < since:
        return "process" in dict(packed_records(event))
    return bool(event.wall_time <= until)


def dropped_before(entry: Entry) -> int:
    """How many entries before this one its writer could not get onto the disk."""
    return sum(int(record["entries"]) for record in entry.records("dropped"))


def time_range(path: Path) -> list[float]:
    """The times of a file's first and last intact entries. Empty if it has none."""
    first = next(_wall_times(path, 0), None)
    for start in _tails(path):
        if first and (times := list(_wall_times(path, start))):
            return [first, times[-1]]
    return []


def read_run(directory: Path, on_skip: OnSkip = _ignore) -> Iterator[Entry]:
    for path in layout.event_files(directory):
        yield from read_file(path, on_skip)


def last_entry(directory: Path) -> Entry | None:
    """The newest intact entry of a run, found by reading as little of its end as will do."""
    for path in reversed(layout.event_files(directory)):
        for start in _tails(path):
            if entries := list(read_between(path, start=start)):
                return entries[-1]
    return None


def last_gpu_uuids(logdir: Path) -> dict[int, str]:
    """The card that each of the daemon's GPU directories last held, the most recent last."""
    found = []
    for index, directory in layout.gpu_runs(logdir).items():
        for path in reversed(layout.event_files(directory)):
            with contextlib.suppress(OSError, NewerFormatError):
                if (header := read_header(path)) and header.gpu_uuid:
                    found.append((path.name, index, header.gpu_uuid))
                    break
    return {index: uuid for _, index, uuid in sorted(found)}


def gpu_numbers(logdir: Path) -> dict[str, int]:
    """The number that the daemon last gave to each GPU of this log directory, by UUID."""
    return {uuid: index for index, uuid in last_gpu_uuids(logdir).items()}


def _tails(path: Path) -> Iterator[int]:
    """Where ever longer ends of a file start."""
    start, tail_bytes = path.stat().st_size, _TAIL_BYTES
    while start > 0:
        start, tail_bytes = max(0, start - tail_bytes), tail_bytes * 4
        yield start


def _wall_times(path: Path, start: int) -> Iterator[float]:
    with path.open("rb") as file:
        file.seek(start)
        for item in unframe(file):
            if not isinstance(item, Skipped):
                with contextlib.suppress(ValueError):
                    yield parse_event(item[1]).wall_time

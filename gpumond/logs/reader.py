"""Reading event files back, in constant memory, past any damage."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from gpumond.logs import layout
from gpumond.logs.decoding import FileDecoder, decode_records, may_hold, wall_time_of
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
    first = next(_entries(path, 0, _ignore), None)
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
    return (entry for entry in _entries(path, 0, on_skip) if not entry.records(HEADER_KIND))


def read_between(
    path: Path,
    since: float,
    until: float,
    on_skip: OnSkip,
    on_read: Callable[[int], None],
    *,
    with_scalars: bool = True,
) -> Iterator[Entry]:
    """The entries of a period, and the earlier ones that say whose a process is.

    `on_read` hears how many more bytes have been passed.
    """

    def is_wanted(payload: bytes) -> bool:
        on_read(len(payload))
        wall_time = wall_time_of(payload) or since
        return wall_time <= until and (wall_time >= since or may_hold(payload, "process"))

    return _entries(path, 0, on_skip, is_wanted, with_scalars)


def first_time(path: Path) -> float | None:
    """The time of a file's first intact entry."""
    with path.open("rb") as file:
        return next((wall_time_of(i[1]) for i in unframe(file) if not isinstance(i, Skipped)), None)


def last_time(path: Path) -> float | None:
    """The time of a file's last intact entry."""
    with path.open("rb") as file:
        for start in _tails(path):
            file.seek(start)
            records = [item for item in unframe(file) if not isinstance(item, Skipped)]
            if records:
                return wall_time_of(records[-1][1])
    return None


def read_run(directory: Path, on_skip: OnSkip = _ignore) -> Iterator[Entry]:
    for path in layout.event_files(directory):
        yield from read_file(path, on_skip)


def last_entry(directory: Path) -> Entry | None:
    """The newest intact entry of a run, found by reading as little of its end as will do."""
    for path in reversed(layout.event_files(directory)):
        for start in _tails(path):
            if entries := list(_entries(path, start, _ignore)):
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


def _entries(
    path: Path,
    start: int,
    on_skip: OnSkip,
    is_wanted: Callable[[bytes], bool] = bool,
    with_scalars: bool = True,
) -> Iterator[Entry]:
    decode = FileDecoder().decode if with_scalars else decode_records
    with path.open("rb") as file:
        file.seek(start)
        for item in unframe(file):
            if isinstance(item, Skipped):
                on_skip(path, item)
                continue
            offset, payload = item
            try:
                entry = decode(payload) if is_wanted(payload) else None
            except ValueError as error:
                on_skip(path, Skipped(offset, len(payload), str(error)))
                continue
            if entry is not None:
                yield entry

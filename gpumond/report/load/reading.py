"""Reading many files as one stream in the order of time, past whatever is wrong with them."""

import heapq
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Protocol, TypeVar

from gpumond.logs import job_records
from gpumond.logs.entries import Entry
from gpumond.logs.framing import Skipped
from gpumond.logs.point_sums import sum_points
from gpumond.logs.reader import read_between
from gpumond.logs.sample_decoder import SampleDecoder
from gpumond.model.samples import Sample
from gpumond.model.text import counted
from gpumond.report.load.shelf import LogFile, Skips
from gpumond.report.period import Period

T = TypeVar("T")
Decode = Callable[[Entry], Iterable[T]]
Item = tuple[float, LogFile, T]

_PROGRESS_EVERY_BYTES = 1 << 18


class Progress(Protocol):
    def expect(self, size: int) -> None:
        """So many more bytes are to be read."""

    def advance(self, size: int) -> None: ...


class Reader:
    def __init__(self, skips: Skips, progress: Progress | None = None) -> None:
        self.dropped = 0
        """Entries that their writers could not get onto the disk."""
        self._skips = skips
        self._progress = progress
        self._untold_bytes = 0

    def expect(self, files: Iterable[LogFile]) -> None:
        if self._progress:
            self._progress.expect(sum(file.size for file in files))

    def samples(self, files: Iterable[LogFile], period: Period) -> Iterator[Item[Sample]]:
        def decoder(file: LogFile) -> Decode[Sample]:
            decode = SampleDecoder(file.header).decode
            return lambda entry: filter(None, [decode(entry)])

        return self.merged(files, period, decoder)

    def records(self, files: Iterable[LogFile], period: Period) -> Iterator[Item[Entry]]:
        """Entries without their scalars."""

        def items_of(file: LogFile) -> Iterator[Item[Entry]]:
            for entry in self._entries(file, period, with_scalars=False):
                if entry.wall_time >= period.since:
                    yield entry.wall_time, file, entry

        return _in_order(files, items_of)

    def job_values(self, file: LogFile, entries: Iterable[Entry]) -> list[job_records.JobValue]:
        """Of one entry, or the sum of several that hold a point each."""
        rest = iter(entries)
        first, second = next(rest), next(rest, None)
        if second is None:
            return self._decoded(file, first, job_records.decode)
        try:
            return [sum_points(itertools.chain([first, second], rest))]
        except ValueError:
            self._skips.add(file.path, f"a record at or after step {first.step} is malformed.")
            return []

    def merged(
        self, files: Iterable[LogFile], period: Period, decoder: Callable[[LogFile], Decode[T]]
    ) -> Iterator[Item[T]]:
        def items_of(file: LogFile) -> Iterator[Item[T]]:
            decode = decoder(file)
            for entry in self._entries(file, period):
                for value in self._decoded(file, entry, decode):
                    if entry.wall_time >= period.since:
                        yield entry.wall_time, file, value

        return _in_order(files, items_of)

    def _entries(self, file: LogFile, period: Period, with_scalars: bool = True) -> Iterator[Entry]:
        try:
            for entry in read_between(
                file.path, *period, self._note_skip, self._note_bytes, with_scalars=with_scalars
            ):
                if entry.records("dropped"):
                    self.dropped += sum(self._decoded(file, entry, _dropped_before))
                yield entry
        except OSError as error:  # retention may have deleted it
            self._skips.add(file.path, f"{error.strerror}.")

    def _decoded(self, file: LogFile, entry: Entry, decode: Decode[T]) -> list[T]:
        try:
            return list(decode(entry))
        except (LookupError, TypeError, ValueError):
            self._skips.add(file.path, f"a record at step {entry.step} is malformed.")
            return []

    def _note_skip(self, path: Path, skipped: Skipped) -> None:
        where = f"{counted(skipped.size, 'byte')} at {skipped.offset:,}"
        self._skips.add(path, f"{where}: {skipped.reason}. The rest was read.")

    def _note_bytes(self, size: int) -> None:
        self._untold_bytes += size
        if self._untold_bytes >= _PROGRESS_EVERY_BYTES and self._progress:
            self._progress.advance(self._untold_bytes)
            self._untold_bytes = 0


def _dropped_before(entry: Entry) -> list[int]:
    return [int(record["entries"]) for record in entry.records("dropped")]


def _in_order(
    files: Iterable[LogFile], items_of: Callable[[LogFile], Iterator[Item[T]]]
) -> Iterator[Item[T]]:
    """A file is opened only when its time has come: there may be thousands."""
    waiting = sorted(files, key=lambda file: (file.period.since, file.path), reverse=True)
    heads: list[tuple[float, int, Item[T], Iterator[Item[T]]]] = []
    order = itertools.count()

    def take_next(items: Iterator[Item[T]]) -> None:
        if item := next(items, None):
            heapq.heappush(heads, (item[0], next(order), item, items))

    while waiting or heads:
        if waiting and waiting[-1].period.since <= (heads[0][0] if heads else math.inf):
            take_next(items_of(waiting.pop()))
        else:
            _, _, item, items = heapq.heappop(heads)
            yield item
            if waiting or heads:
                take_next(items)
            else:
                yield from items

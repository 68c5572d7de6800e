"""Reading many files as one stream in the order of time, past whatever is wrong with them."""

import heapq
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Protocol, TypeVar

from gpumond.logs import job_records
from gpumond.logs.entries import Entry
from gpumond.logs.framing import Skipped
from gpumond.logs.reader import read_between
from gpumond.logs.sample_decoder import SampleDecoder
from gpumond.model.samples import Sample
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

    def job_values(
        self, files: Iterable[LogFile], period: Period
    ) -> Iterator[Item[job_records.JobValue]]:
        return self.merged(files, period, lambda file: job_records.decode)

    def merged(
        self, files: Iterable[LogFile], period: Period, decoder: Callable[[LogFile], Decode[T]]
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
                file = waiting.pop()
                take_next(self._items(file, period, decoder(file)))
            else:
                _, _, item, items = heapq.heappop(heads)
                yield item
                take_next(items)

    def _items(self, file: LogFile, period: Period, decode: Decode[T]) -> Iterator[Item[T]]:
        try:
            for entry in read_between(file.path, *period, self._note_skip, self._note_bytes):
                values = self._decoded(file, entry, decode)
                if entry.wall_time >= period.since:
                    yield from ((entry.wall_time, file, value) for value in values)
        except OSError as error:  # retention may have deleted it
            self._skips.add(file.path, f"{error.strerror}.")

    def _decoded(self, file: LogFile, entry: Entry, decode: Decode[Any]) -> list[Any]:
        try:
            self.dropped += sum(record["entries"] for record in entry.records("dropped"))
            return list(decode(entry))
        except (LookupError, TypeError, ValueError):
            self._skips.add(file.path, f"a record at step {entry.step} is malformed.")
            return []

    def _note_skip(self, path: Path, skipped: Skipped) -> None:
        where = f"{skipped.size:,} bytes at {skipped.offset:,}"
        self._skips.add(path, f"{where} are {skipped.reason}. The rest was read.")

    def _note_bytes(self, size: int) -> None:
        self._untold_bytes += size
        if self._untold_bytes >= _PROGRESS_EVERY_BYTES and self._progress:
            self._progress.advance(self._untold_bytes)
            self._untold_bytes = 0

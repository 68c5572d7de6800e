"""Reading many files as one stream of decoded records, in the order of time, past any damage."""

import heapq
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Protocol, TypeVar

from gpumond.logs import job_records
from gpumond.logs.entries import Entry
from gpumond.logs.framing import Skipped
from gpumond.logs.job_records import JobValue
from gpumond.logs.reader import dropped_before, read_between
from gpumond.logs.sample_decoder import SampleDecoder
from gpumond.model.samples import Sample
from gpumond.model.text import counted
from gpumond.report.period import Period
from gpumond.report.read.index import LogFile, LogIndex

T = TypeVar("T")
Decoder = Callable[[LogFile], Callable[[Entry], Iterable[T]]]
"""Makes the function that decodes the entries of one file."""
Stream = Iterator[tuple[LogFile, T]]
Scalars = tuple[Entry, Sample | None]  # a daemon's sample tells whose a process's scalars are


class Progress(Protocol):
    """A listener for how many more bytes are to be read, and how many more have been."""

    def expect(self, size: int) -> None: ...

    def advance(self, size: int) -> None: ...


class LogReader:
    """A reader of an index's files. It notes in the index what it has to skip."""

    def __init__(self, index: LogIndex, progress: Progress | None = None) -> None:
        self.index = index
        self.dropped = 0  # entries that their writers could not get onto the disk
        self._progress = progress

    def expect(self, files: Iterable[LogFile]) -> None:
        if self._progress:
            self._progress.expect(sum(file.size for file in files))

    def samples(self, files: Iterable[LogFile], period: Period) -> Stream[Sample]:
        entries = self._decoded(files, period, _with_sample)
        return ((file, sample) for file, (_, sample) in entries if sample)

    def job_values(self, files: Iterable[LogFile], period: Period) -> Stream[JobValue]:
        return self._decoded(files, period, lambda _: job_records.decode, scalars=False)

    def scalars(self, files: Sequence[LogFile], period: Period) -> Stream[Scalars]:
        """Run by run, each in the order of time."""
        self.expect(files)
        for file in sorted(files, key=lambda file: (file.run, file.path.name)):
            yield from self._decoded([file], period, _with_sample)

    def _decoded(
        self, files: Iterable[LogFile], period: Period, decoder: Decoder[T], scalars: bool = True
    ) -> Stream[T]:
        def read(file: LogFile) -> Iterator[tuple[float, int, LogFile, list[T]]]:
            # There may be thousands of files. This keeps each closed until its time has come.
            yield file.period.since, -1, file, []
            decode = decoder(file)
            for entry in self._entries(file, period, scalars):
                try:
                    self.dropped += dropped_before(entry)
                    values = list(decode(entry))
                except (LookupError, TypeError, ValueError):
                    self.index.skips.add(file.path, f"a record at step {entry.step} is malformed.")
                    continue
                if entry.wall_time >= period.since:
                    yield entry.wall_time, entry.step, file, values

        streams = map(read, sorted(files, key=lambda file: (file.period.since, file.path)))
        for _, _, file, values in heapq.merge(*streams, key=itemgetter(0, 1)):
            for value in values:
                yield file, value

    def _entries(self, file: LogFile, period: Period, scalars: bool) -> Iterator[Entry]:
        on_read = self._progress.advance if self._progress else None
        try:
            yield from read_between(file.path, *period, self._note_skip, on_read, scalars)
        except OSError as error:  # retention may have deleted it
            self.index.skips.add(file.path, f"{error.strerror}.")

    def _note_skip(self, path: Path, skipped: Skipped) -> None:
        where = f"{counted(skipped.size, 'byte')} at {skipped.offset:,}"
        self.index.skips.add(path, f"{where}: {skipped.reason}. The rest was read.")


def _with_sample(file: LogFile) -> Callable[[Entry], Iterable[Scalars]]:
    decoder = SampleDecoder(file.header)
    return lambda entry: [(entry, decoder.decode(entry))]

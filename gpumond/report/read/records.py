"""Reading many files as one stream of decoded records, in order, past any damage."""

import functools
import heapq
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

from gpumond.logs.entries import Entry
from gpumond.logs.framing import Skipped
from gpumond.logs.reader import read_between
from gpumond.logs.records import job_records
from gpumond.logs.records.samples import SampleDecoder
from gpumond.model.printing.text import counted
from gpumond.model.samples import Sample
from gpumond.report.period import Period
from gpumond.report.read.index import LogFile, LogIndex

Progress = Callable[[int, int], None]  # takes the bytes to read in all, and those just read


class Decoded(NamedTuple):
    """An entry, with its records in named fields: the daemon's sample, or a job's values."""

    file: LogFile
    entry: Entry
    sample: Sample | None = None
    values: Sequence[job_records.JobValue] = ()


class LogReader(LogIndex):
    """An index that also reads its files."""

    def __init__(self, directories: Iterable[Path], progress: Progress | None) -> None:
        super().__init__(directories)
        self.dropped = 0  # entries that their writers could not get onto the disk
        self._progress, self._expected = progress, 0

    def expect(self, files: Iterable[LogFile]) -> None:
        self._expected += sum(file.size for file in files)

    def read(self, files: Iterable[LogFile], period: Period, *, of_job: bool) -> Iterator[Decoded]:
        """Gives a job's values if `of_job`, and else scalars and samples."""
        files = sorted(files, key=lambda file: (file.period.since, file.path))
        by_part = of_job and _are_of_one_timer(files)
        streams = (_with_order(self._decoded(file, period, of_job), by_part) for file in files)
        return map(itemgetter(1), heapq.merge(*streams, key=itemgetter(0)))

    def _decoded(self, file: LogFile, period: Period, of_job: bool) -> Iterator[Decoded]:
        # There may be thousands of files. An empty entry keeps each closed until its time has come.
        yield Decoded(file, Entry(-1, file.period.since))
        samples = SampleDecoder(file.header)
        on_read = self._progress and functools.partial(self._progress, self._expected)
        with self.skipping_errors(file.path):
            for entry in read_between(file.path, *period, self._note_damage, on_read, not of_job):
                try:
                    for record in entry.records("dropped"):
                        self.dropped += int(record["entries"])
                    sample = None if of_job else samples.decode(entry)
                    values = list(job_records.decode(entry)) if of_job else ()
                except (LookupError, TypeError, ValueError):
                    self.skip(file.path, f"a record at step {entry.step} is malformed.")
                    continue
                if entry.wall_time >= period.since:
                    yield Decoded(file, entry, sample, values)

    def _note_damage(self, path: Path, skipped: Skipped) -> None:
        where = f"{counted(skipped.size, 'byte')} at {skipped.offset:,}"
        self.skip(path, f"{where}: {skipped.reason}. The rest was read.")


def _with_order(
    entries: Iterator[Decoded], by_part: bool
) -> Iterator[tuple[tuple[float, ...], Decoded]]:
    """Gives one file's entries keys that never fall, though its clock may be set back."""
    set_back_s, last = 0.0, -math.inf
    for each in entries:
        wall_time, launch = each.entry.wall_time, each.file.launch
        set_back_s, last = set_back_s + max(last - wall_time, 0.0), wall_time
        part = launch.part if by_part and launch else 0
        yield (part, wall_time + set_back_s, each.entry.step), each


def _are_of_one_timer(files: Iterable[LogFile]) -> bool:
    """Each timer of a process counts its parts from 1, with a directory for each GPU of a part."""
    places = {(f.launch and f.launch.part, f.header.gpu_index, f.path.parent) for f in files}
    return len({place[:2] for place in places}) == len(places)

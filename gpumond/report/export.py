"""Every logged scalar as a row of CSV."""

import csv
import math
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime, timezone
from typing import IO

from gpumond.logs.entries import Entry
from gpumond.logs.sample_decoder import SampleDecoder
from gpumond.model.catalogue import SLOT_METRICS, slot_tag
from gpumond.model.errors import GpumondError
from gpumond.model.text import csv_literal, printable
from gpumond.model.units import listed
from gpumond.report.build import Request
from gpumond.report.load.jobs import choose_job, find_jobs
from gpumond.report.load.reading import Decode, Progress, Reader
from gpumond.report.load.shelf import LogFile, Shelf

COLUMNS = (
    "time", "step", "directory", "host", "job", "rank", "gpu", "gpu_uuid", "tag", "value",
    "pid", "user", "program",
)  # fmt: skip

Row = Sequence[object]

_NO_PROCESS = (None, None, None)


class Export:
    """Finds what there is when it is made, so that an error comes before any file is."""

    def __init__(self, request: Request, progress: Progress | None = None) -> None:
        self._shelf, self._period = Shelf(request.directories), request.period
        files = self._shelf.job_files()
        if request.run is not None:
            job = choose_job(find_jobs(self._shelf), request.run)
            files = [file for process in job.processes for file in process.files]
            self._period = self._period.within(job.period)
        files += self._shelf.daemon_files(self._period)
        self._files = [file for file in files if file.period.meets(self._period)]
        if not self._files and request.period != (-math.inf, math.inf):
            where = listed(request.directories)
            raise GpumondError(f"{where} holds nothing of that time. Widen --since and --until.")
        if not self._files:
            raise self._shelf.nothing_error()
        self._reader = Reader(self._shelf.skips, progress)

    @property
    def skipped(self) -> list[str]:
        return self._shelf.skips.notes()

    def write(self, out: IO[str]) -> int:
        """Run by run, each in the order of time. Gives the number of rows."""
        self._reader.expect(self._files)
        writer, count = csv.writer(out, lineterminator="\n"), 0
        writer.writerow(COLUMNS)
        for file in sorted(self._files, key=lambda file: (file.run, file.path.name)):
            for _, _, rows in self._reader.merged([file], self._period, _decoder):
                writer.writerows(rows)
                count += len(rows)
        return count


def _decoder(file: LogFile) -> Decode[list[Row]]:
    header, samples = file.header, SampleDecoder(file.header)
    place = _cells(
        [file.run, header.host, header.job, header.rank, header.gpu_index, header.gpu_uuid]
    )
    tags: dict[str, object] = {}

    def rows_of(entry: Entry) -> Iterator[list[Row]]:
        sample = samples.decode(entry)
        owners = {
            slot_tag(metric, process.slot): _cells(
                [process.pid, process.owner.user, process.owner.program]
            )
            for process in (sample.processes or () if sample else ())
            for metric in SLOT_METRICS
            if process.slot is not None
        }
        moment = datetime.fromtimestamp(entry.wall_time, timezone.utc)
        when = moment.isoformat(timespec="milliseconds").replace("+00:00", "Z"), entry.step
        for tag in entry.scalars.keys() - tags.keys():
            (tags[tag],) = _cells([tag])
        yield [
            (*when, *place, tags[tag], f"{value:.8g}", *owners.get(tag, _NO_PROCESS))
            for tag, value in entry.scalars.items()
        ]

    return rows_of


def _cells(values: Iterable[object]) -> tuple[object, ...]:
    return tuple(csv_literal(printable(v)) if isinstance(v, str) else v for v in values)

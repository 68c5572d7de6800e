"""Every logged scalar as a row of CSV."""

import csv
import functools
from collections.abc import Iterable
from datetime import datetime, timezone
from typing import IO

from gpumond.model.metrics.catalogue import SLOT_METRICS, slot_tag
from gpumond.model.printing.text import csv_literal, printable
from gpumond.report.read.records import Decoded

COLUMNS = (
    "time", "step", "directory", "host", "job", "rank", "gpu", "gpu_uuid", "tag", "value",
    "pid", "user", "program",
)  # fmt: skip

_NO_PROCESS = (None, None, None)


def write_csv(entries: Iterable[Decoded], out: IO[str]) -> int:
    """Gives the number of rows."""
    writer, count = csv.writer(out, lineterminator="\n"), 0
    writer.writerow(COLUMNS)
    for file, entry, sample, _ in entries:
        moment = datetime.fromtimestamp(entry.wall_time, timezone.utc)
        when = moment.isoformat(timespec="milliseconds").replace("+00:00", "Z"), entry.step
        run = file.header
        where = _cells(file.run, run.host, run.job, run.rank, run.gpu_index, run.gpu_uuid)
        owners = {
            slot_tag(metric, each.slot): _cells(each.pid, each.owner.user, each.owner.program)
            for each in (sample and sample.processes) or ()
            for metric in SLOT_METRICS
            if each.slot is not None
        }
        writer.writerows(
            (*when, *where, *_cells(tag), f"{value:.8g}", *owners.get(tag, _NO_PROCESS))
            for tag, value in entry.scalars.items()
        )
        count += len(entry.scalars)
    return count


@functools.lru_cache(maxsize=4096)
def _cells(*values: object) -> tuple[object, ...]:
    return tuple(csv_literal(printable(v)) if isinstance(v, str) else v for v in values)

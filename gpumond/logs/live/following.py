"""Reading what a rank adds to its log, while it runs."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from gpumond.logs import layout
from gpumond.logs.reader import read_between, read_header
from gpumond.logs.records import job_records

# The end of a file may be a record that is half written, so each look goes back over this much.
_OVERLAP_BYTES = 1 << 16
_RANK = re.compile(r"rank[0-9]+-")


class RankFollower:
    """It also finds the directories that the process begins later, as when its step count falls."""

    def __init__(self, newest_file: Path) -> None:
        header = read_header(newest_file)
        self._process = header and (header.host, header.pid)
        self._job_directory = newest_file.parent.parent
        prefix = _RANK.match(newest_file.parent.name)
        self._runs = f"{prefix[0]}*" if prefix else newest_file.parent.name
        self._sizes: dict[Path, int] = {}
        self._is_its_own: dict[Path, bool] = {}

    def directories(self) -> list[Path]:
        return sorted({path.parent for path in self._files()})

    def news(self) -> Iterator[tuple[float, job_records.JobValue]]:
        """From the end of each file that has grown, with its time. Some have been given before."""
        for path, size in self._files().items():
            if size != self._sizes.get(path):
                start = max(self._sizes.get(path, size) - _OVERLAP_BYTES, 0)
                self._sizes[path] = size
                yield from _values(path, start)

    def _files(self) -> Mapping[Path, int]:
        sizes = {}
        for run in self._job_directory.glob(self._runs):
            for path in layout.event_files(run):
                with contextlib.suppress(OSError):
                    if path not in self._is_its_own and (header := read_header(path)):
                        self._is_its_own[path] = (header.host, header.pid) == self._process
                    if self._is_its_own.get(path):
                        sizes[path] = path.stat().st_size
        return sizes


def _values(path: Path, start: int) -> Iterator[tuple[float, job_records.JobValue]]:
    with contextlib.suppress(OSError):
        for entry in read_between(path, with_scalars=False, start=start):
            with contextlib.suppress(ValueError):
                for value in job_records.decode(entry):
                    yield entry.wall_time, value

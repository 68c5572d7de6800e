"""Finding event files, with the header and the period of each."""

import contextlib
import itertools
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from gpumond.logs import layout
from gpumond.logs.entries import Entry, Header
from gpumond.logs.reader import NewerFormatError, last_in_file, read_between, read_header
from gpumond.logs.records import job_records
from gpumond.model.errors import GpumondError
from gpumond.model.points import Launch
from gpumond.model.printing.text import counted
from gpumond.model.printing.units import listed
from gpumond.report.period import Period

_NOTES_KEPT = 20


@dataclass(frozen=True)
class LogFile:
    path: Path
    run: str  # its directory, from the one that the user named
    header: Header
    period: Period
    size: int
    launch: Launch | None  # of a job
    has_ended: bool  # its last entry closes a job or a command


class LogIndex:
    """The event files below some directories. It opens only those that a question needs."""

    def __init__(self, directories: Iterable[Path]) -> None:
        self._skipped: dict[Path, str] = {}
        self.directories = list(directories)
        self._runs: dict[Path, tuple[str, list[Path]]] = {}
        self._opened: dict[Path, LogFile | None] = {}
        for directory in self.directories:
            self._walk(directory)
        if not self._runs:
            raise self.nothing_error()

    def skip(self, path: Path, reason: str) -> None:
        self._skipped.setdefault(path, reason)

    def skip_notes(self) -> list[str]:
        """The files that could not be read, with the first reason for each."""
        notes = [f"{path}: {reason}" for path, reason in self._skipped.items()]
        if more := len(notes[_NOTES_KEPT:]):
            notes[_NOTES_KEPT:] = [f"And {counted(more, 'more file')}."]
        return notes

    @contextlib.contextmanager
    def skipping_errors(self, path: Path) -> Iterator[None]:
        try:
            yield
        except NewerFormatError:
            self.skip(path, "it is in a newer log format. Upgrade gpumond.")
        except OSError as error:  # retention may have deleted it
            self.skip(path, f"{error.strerror}.")

    def nothing_error(self) -> GpumondError:
        skipped = "".join(f" Skipped {note}" for note in self.skip_notes()[:1])
        return GpumondError(
            f"There are no gpumond logs in {listed(self.directories)}. Make some with "
            f"`gpumond run -- python train.py`, or name another directory.{skipped}"
        )

    def job_files(self, role: str = "job") -> list[LogFile]:
        """All the jobs' or commands' files, since the first of a job tells when it began."""
        runs = (run for run in self._runs if not layout.is_daemon_run(run))
        return [file for file in self._files(runs, Period()) if file.header.role == role]

    def daemon_files(self, period: Period) -> list[LogFile]:
        files = self._files(self._runs, period)
        return [file for file in files if file.header.role in ("gpu", "host")]

    def _files(self, runs: Iterable[Path], period: Period) -> Iterator[LogFile]:
        for run in runs:
            name, paths = self._runs[run]
            for path, following in itertools.zip_longest(paths, paths[1:]):
                if following and layout.stamp_of(following) + 1 < period.since:
                    continue  # it ended before the next began, whose stamp is in whole seconds
                if path not in self._opened:
                    self._opened[path] = self._open(path, name)
                if (file := self._opened[path]) and file.period.meets(period):
                    yield file

    def _walk(self, top: Path) -> None:
        if not top.is_dir():
            problem = "is not a directory" if top.exists() else "does not exist"
            raise GpumondError(f"{top} {problem}. Name a log directory, such as runs/.")

        def note(error: OSError) -> None:
            self.skip(Path(error.filename), f"{error.strerror}.")

        for root, folders, names in os.walk(top, onerror=note):
            for folder in sorted(folders):
                self._note_if_passed_over(Path(root, folder))
            paths = [Path(root, name) for name in sorted(names) if layout.is_event_file(name)]
            # A pipe under such a name would never open.
            ours = [path for path in paths if path.is_file()]
            for path in sorted(set(paths) - set(ours)):
                self.skip(path, "it is not a plain file.")
            if ours:
                name = Path(root) if len(self.directories) > 1 else Path(root).relative_to(top)
                self._runs.setdefault(Path(root).resolve(), (name.as_posix(), ours))

    def _note_if_passed_over(self, folder: Path) -> None:
        """A link to a directory that is read anyway, such as `latest`, hides nothing."""
        if os.path.islink(folder):
            target = folder.resolve()
            if not any(target.is_relative_to(os.path.realpath(top)) for top in self.directories):
                self.skip(folder, "it is a link, and links are not followed. Name it to read it.")

    def _open(self, path: Path, run: str) -> LogFile | None:
        with self.skipping_errors(path):
            header, opening = read_header(path), list(itertools.islice(read_between(path), 2))
            if header and (last := last_in_file(path)):
                period = Period(*sorted([opening[0].wall_time, last.wall_time]))  # clocks jump back
                size, has_ended = path.stat().st_size, bool(last.records("ending"))
                return LogFile(path, run, header, period, size, _launch(opening[-1]), has_ended)
            self.skip(path, "its header is damaged or missing.")
        return None


def _launch(entry: Entry) -> Launch | None:
    with contextlib.suppress(ValueError):
        return next((each for each in job_records.decode(entry) if isinstance(each, Launch)), None)
    return None

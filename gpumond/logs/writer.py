"""Writing one run's event files."""

import contextlib
import io
import os
from dataclasses import dataclass
from pathlib import Path

from gpumond.logs.disk.descriptors import HeldFile
from gpumond.logs.disk.directories import make_directory
from gpumond.logs.entries import Entry, Run
from gpumond.logs.events import Describe, FileEncoder
from gpumond.logs.layout import next_event_file

# A file takes its real name once its first entry is in it. So a full disk leaves no empty
# files, and TensorBoard never sees one that is then deleted, which would break it.
DRAFT_NAME = ".opening"
_NO_FOLLOW = getattr(os, "O_NOFOLLOW", 0)
_APPEND = os.O_WRONLY | os.O_APPEND | _NO_FOLLOW | getattr(os, "O_BINARY", 0)


@dataclass(frozen=True)
class Rotation:
    """The size and the age at which a new event file is started.

    TensorBoard fails beyond 1,024 files. These keep a year of 8 GPUs below that at any interval.
    """

    max_bytes: int = 4 << 30
    max_age_s: float = 7 * 86_400


@dataclass
class _OpenFile:
    run: Run
    path: Path
    held: HeldFile
    encoder: FileEncoder
    first_wall_time: float
    size: int


class RunWriter:
    """An unbuffered writer of one run's entries. It blocks on the disk: see Spool."""

    def __init__(
        self, logdir: Path, describe: Describe = lambda tag: "", rotation: Rotation | None = None
    ) -> None:
        self.has_lost_file = False
        self._logdir = logdir
        self._describe = describe
        self._rotation = rotation or Rotation()
        self._file: _OpenFile | None = None

    def write(self, run: Run, entry: Entry) -> None:
        """Write `entry`, or raise. The write after a failure goes to a new file."""
        self.check()
        try:
            if self._file is not None and self._continues(self._file, run, entry):
                data = self._file.encoder.encode(entry)
                with io.FileIO(self._file.held.descriptor(), "w", closefd=False) as stream:
                    self._file.size += _write_all(stream, data)
            else:
                self.close()
                self._file = self._begin_file(run, entry)
        except BaseException:
            self.close()  # readers lose whatever follows a torn record
            raise

    def check(self) -> None:
        """Writing to a file that was deleted, moved or truncated succeeds, and loses the data."""
        if self._file is None:
            return
        size = 0
        with contextlib.suppress(OSError):
            size = self._file.path.stat().st_size
        if size != self._file.size:
            self.has_lost_file |= size < self._file.size
            self.close()

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.held.close()

    def _continues(self, file: _OpenFile, run: Run, entry: Entry) -> bool:
        return (
            (file.run is run or file.run == run)
            and file.size < self._rotation.max_bytes
            and entry.wall_time - file.first_wall_time < self._rotation.max_age_s
        )

    def _begin_file(self, run: Run, entry: Entry) -> _OpenFile:
        directory = make_directory(self._logdir, run.path)
        path = directory / next_event_file(os.listdir(directory), entry.wall_time, run.header.host)
        encoder = FileEncoder(self._describe)
        data = encoder.opening(run.header, entry) + encoder.encode(entry)
        draft = directory / DRAFT_NAME
        draft.unlink(missing_ok=True)
        try:
            with io.FileIO(draft, "x", opener=_open_no_follow) as stream:
                size = _write_all(stream, data)
            draft.rename(path)  # Windows renames only a closed file
        finally:
            draft.unlink(missing_ok=True)
        held = HeldFile(path, _APPEND)
        with contextlib.suppress(OSError):  # the entry is on disk, and must not be written again
            held.descriptor()
        return _OpenFile(run, path, held, encoder, entry.wall_time, size)


def _open_no_follow(path: str, flags: int) -> int:
    return os.open(path, flags | _NO_FOLLOW, 0o644)


def _write_all(stream: io.FileIO, data: bytes) -> int:
    """A write to a full disk comes up short; only the next one raises."""
    written = 0
    while written < len(data):
        written += stream.write(data[written:])
    return written

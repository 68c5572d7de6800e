"""The user's source files, where they are at hand and as they were when the job ran."""

import contextlib
import importlib.util
import os
import re
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path

from gpumond.logs.disk.source_files import digest_of, read_source
from gpumond.model.locations import Location

_FILES_KEPT = 512
_LONGEST_QUOTE = 160

_within: ContextVar[Sequence[Path] | None] = ContextVar("sources_within", default=None)


@contextlib.contextmanager
def sources_within(directories: Sequence[Path]) -> Iterator[None]:
    """Meanwhile no file elsewhere is at hand. A server's visitors may see only what it serves."""
    token = _within.set([directory.resolve() for directory in directories])
    try:
        yield
    finally:
        _within.reset(token)


def _may_read(file: str) -> bool:
    if (directories := _within.get()) is None:
        return True
    return "\0" not in file and any(map(Path(os.path.realpath(file)).is_relative_to, directories))


class Sources:
    def __init__(self) -> None:
        self._digests: dict[str, str] = {}

    def add(self, file: str, digest: str) -> None:
        if len(self._digests) < _FILES_KEPT:
            self._digests[file] = digest

    def quote(self, location: Location) -> str | None:
        lines = self._lines(location.file)
        if not 0 < location.line <= len(lines):
            return None
        line = lines[location.line - 1].strip()
        return line if len(line) <= _LONGEST_QUOTE else f"{line[:_LONGEST_QUOTE]}..."

    def find(self, pattern: str) -> list[Location]:
        """The lines that match outside a comment. No sample sees where a setting is made."""
        found = []
        for file in self._digests:
            function = "<module>"
            for number, line in enumerate(self._lines(file), 1):
                if definition := re.match(r"\s*(?:async )?def (\w+)", line):
                    function = definition[1]
                elif re.match(r"[^\s#)]", line):
                    function = "<module>"
                if re.search(pattern, line.partition("#")[0]):
                    found.append(Location(file, number, function))
        return found

    def _lines(self, file: str) -> list[str]:
        source = read_source(file) if file in self._digests and _may_read(file) else None
        if source is None or digest_of(source) != self._digests[file]:
            return []
        try:
            return importlib.util.decode_source(source).split("\n")
        except (SyntaxError, ValueError):  # no Python, whatever its name
            return []

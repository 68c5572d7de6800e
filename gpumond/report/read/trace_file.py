"""Reading the JSON of a trace one event at a time.

Each event goes through the standard decoder. A strict streaming parser would refuse real traces:
torch writes names unescaped, so they can hold control characters, quotes and broken UTF-8.
"""

import codecs
import contextlib
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gpumond.model.errors import GpumondError
from gpumond.report.read.records import Progress

MAX_TRACE_BYTES = 1_000_000_000  # unpacked

_LONGEST_VALUE = 1 << 22
_MOST_DAMAGED = 1000
_GZIP_MAGIC = b"\x1f\x8b"
_TRACE_KEYS = re.compile(rb'"(traceEvents|schemaVersion|deviceProperties|ph)"\s*:')
_SEPARATORS = re.compile(r"[\s,:]*")
_EVENT_START = re.compile(r'\{\s*"ph"\s*:')
_decode = json.JSONDecoder(strict=False).raw_decode


def is_trace(path: Path) -> bool:
    """By its first bytes, since people name their traces as they like."""
    with _explained(path), path.open("rb") as file:
        head = file.read(1 << 20)
    return head.startswith(_GZIP_MAGIC) or _TRACE_KEYS.search(head) is not None


class TraceFile:
    """`header` and `damaged` are whole once `events` has been read to its end."""

    def __init__(self, path: Path, progress: Progress | None = None) -> None:
        self.header: dict[str, Any] = {}
        self.damaged = 0
        self._path = path
        self._progress = progress
        self._chunks: Iterator[str] = iter(())
        self._text = ""
        self._at = 0

    def events(self) -> Iterator[Any]:
        with _explained(self._path), _opened(self._path) as file:
            self._chunks = self._read_chunks(file, _checked_size(self._path, file))
            first = self._next_character()
            if first == "[":
                yield from self._event_list()
            elif first == "{":
                yield from self._object()
            elif first:
                raise self._no_trace_error()
            else:
                raise GpumondError(f"{self._path} is empty. Export the trace again.")

    def _object(self) -> Iterator[Any]:
        has_events = False
        self._at += 1
        while self._next_character() != "}":
            key = self._header_value()
            if key == "traceEvents" and self._next_character() == "[":
                has_events = True
                yield from self._event_list()
            else:
                self.header[str(key)] = self._header_value()
        if not has_events:
            raise self._no_trace_error()

    def _header_value(self) -> Any:
        self._next_character()
        try:
            value, self._at = _decode(self._text, self._at)
        except (ValueError, RecursionError) as error:
            if _is_at_end(error):
                raise _cut_error(self._path) from None
            raise self._no_trace_error() from None
        return value

    def _event_list(self) -> Iterator[Any]:
        self._at += 1
        while self._next_character() != "]":
            try:
                event, self._at = _decode(self._text, self._at)
            except (ValueError, RecursionError):
                self._skip_damaged_event()
            else:
                yield event
        self._at += 1

    def _skip_damaged_event(self) -> None:
        self.damaged += 1
        following = _EVENT_START.search(self._text, self._at + 1)
        if following is None and len(self._text) - self._at < _LONGEST_VALUE:
            raise _cut_error(self._path)
        if following is None or self.damaged > _MOST_DAMAGED:
            raise GpumondError(
                f"{self._path} is damaged: its events are not JSON. Export it again."
            )
        self._at = following.start()

    def _next_character(self) -> str:
        """Moves to the next value, all of which is then in `_text`. Empty at the end."""
        while True:
            self._at = _SEPARATORS.match(self._text, self._at).end()  # type: ignore[union-attr]
            if len(self._text) - self._at >= _LONGEST_VALUE:
                return self._text[self._at]
            chunk = next(self._chunks, None)
            if chunk is None:
                return self._text[self._at : self._at + 1]
            self._text, self._at = self._text[self._at :] + chunk, 0

    def _read_chunks(self, file: io.BufferedIOBase, size: int) -> Iterator[str]:
        decoder = codecs.getincrementaldecoder("utf-8-sig")("replace")
        while chunk := file.read(_LONGEST_VALUE):
            if self._progress:
                self._progress(size, len(chunk))
            yield decoder.decode(chunk)

    def _no_trace_error(self) -> GpumondError:
        advice = "Give a log directory, or a file that export_chrome_trace() wrote"
        return GpumondError(f"{self._path} is not a torch.profiler trace. {advice}.")


def _is_at_end(error: Exception) -> bool:
    """The decoder points at the start of a string or a word that the end has cut."""
    if not isinstance(error, json.JSONDecodeError):
        return False
    return error.msg.startswith("Unterminated") or len(error.doc) - error.pos <= len("false")


def _opened(path: Path) -> io.BufferedIOBase:
    with path.open("rb") as file:
        is_packed = file.read(len(_GZIP_MAGIC)) == _GZIP_MAGIC
    return gzip.open(path) if is_packed else path.open("rb")


def _checked_size(path: Path, file: io.BufferedIOBase) -> int:
    """Unpacking is quick beside parsing, so a file that is too large or cut fails at once."""
    size = path.stat().st_size
    if isinstance(file, gzip.GzipFile):
        size = 0
        while size <= MAX_TRACE_BYTES and (chunk := file.read(_LONGEST_VALUE)):
            size += len(chunk)
        file.seek(0)
    if size > MAX_TRACE_BYTES:
        raise GpumondError(
            f"{path} is too large: the limit is {MAX_TRACE_BYTES / 1e6:,.0f} MB, unpacked. "
            "Profile fewer steps; two or three are enough."
        )
    return size


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except EOFError:
        raise _cut_error(path) from None
    except (gzip.BadGzipFile, zlib.error):
        raise GpumondError(f"{path} is damaged: it cannot be unpacked. Copy it again.") from None
    except OSError as error:
        raise GpumondError(f"Cannot read {path}: {error.strerror}.") from None


def _cut_error(path: Path) -> GpumondError:
    return GpumondError(
        f"{path} is cut short. If it is still being written, wait; otherwise copy or export it "
        "again."
    )

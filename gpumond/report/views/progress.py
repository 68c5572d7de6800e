"""Showing how far a long read has come, on stderr. A short one shows nothing."""

import sys
import time

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

_QUIET_S = 1.0
_QUIET_BYTES = 1_000_000  # less would read as "0 of 0 MB"
_BETWEEN_FRAMES_S, _BETWEEN_LINES_S = 0.1, 10.0


class ReadProgress:
    """A bar on a terminal, and elsewhere a line now and then."""

    def __init__(self) -> None:
        columns = "Reading logs", BarColumn(), DownloadColumn(), TimeRemainingColumn()
        self._bar = Progress(*columns, console=Console(stderr=True), transient=True)
        self._task = self._bar.add_task("")
        self._done = 0
        self._due = time.monotonic() + _QUIET_S

    def __call__(self, expected: int, size: int) -> None:
        self._done = min(self._done + size, expected)
        if time.monotonic() < self._due or expected < _QUIET_BYTES:
            return
        if sys.stderr.isatty():
            self._due = time.monotonic() + _BETWEEN_FRAMES_S
            self._bar.update(self._task, total=expected, completed=self._done)
            self._bar.start()
        else:
            self._due = time.monotonic() + _BETWEEN_LINES_S
            line = f"Reading logs: {self._done / 1e6:,.0f} of {expected / 1e6:,.0f} MB"
            print(line, file=sys.stderr, flush=True)

    def __enter__(self) -> "ReadProgress":
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

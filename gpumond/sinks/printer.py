"""Printing that never blocks its caller, even if the terminal is paused or the pipe is full."""

import contextlib
import threading
from collections import deque

from gpumond.model.faults import Say
from gpumond.model.printing.text import counted

_CAPACITY = 1000


class Printer:
    """A bounded queue of lines. A thread passes them to `write`, and exits when none is left."""

    def __init__(self, write: Say) -> None:
        self._write = write
        self._lines: deque[str] = deque()
        self._skipped = 0
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    def __call__(self, line: str) -> None:
        with self._lock:
            if len(self._lines) == _CAPACITY:
                self._lines.popleft()
                self._skipped += 1
            self._lines.append(line)
            if self._thread is None:
                thread = threading.Thread(target=self._drain, name="gpumond-print", daemon=True)
                with contextlib.suppress(RuntimeError):  # Python is exiting; `flush` will print
                    thread.start()
                    self._thread = thread

    def flush(self, timeout_s: float) -> None:
        if thread := self._thread:
            thread.join(timeout_s)
        elif self._lines:
            self._drain()

    def _drain(self) -> None:
        while True:
            with self._lock:
                if not self._lines:
                    self._thread = None
                    return
                line, skipped, self._skipped = self._lines.popleft(), self._skipped, 0
            if skipped:
                line = f"({counted(skipped, 'line')} not printed)\n{line}"
            with contextlib.suppress(OSError, ValueError):  # closed: there is nobody left to tell
                self._write(line)

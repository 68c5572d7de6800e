"""The thread that does a capture's work on the disk: it takes requests, and stores the traces."""

import shutil
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from gpumond.client.aggregate.writer import JobWriter
from gpumond.client.probes.capture.analysis import Analysis
from gpumond.client.process.signals import signals_blocked
from gpumond.client.warnings import say
from gpumond.logs import capture_files
from gpumond.model.captures import CaptureNote, CaptureRequest

if TYPE_CHECKING:
    from gpumond.client.session import Session

_ANALYSIS_POLL_S = 0.05
_FIRST_ENTRY_S = 5.0
_STORING_S = 5.0
_IDLE_END_S = 0.2


class Keeper:
    """A capture is logged once its trace is stored, and again with its summary."""

    def __init__(
        self, writer: JobWriter, session: "Session", ask: Callable[[CaptureRequest], None]
    ) -> None:
        self._writer = writer
        self._session = session
        self._ask = ask
        self._to_store: deque[tuple[CaptureNote, Path]] = deque()
        self._to_analyse: deque[tuple[CaptureNote, Path]] = deque()
        self._analysis: Analysis | None = None  # of the first of those
        self._deadline: float | None = None  # once it is closing
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._run, name="gpumond-capture", daemon=True)

    def start(self) -> None:
        with signals_blocked():
            self._thread.start()

    def keep(self, note: CaptureNote, trace: Path) -> None:
        """It takes over the directory in which `trace` lies."""
        self._to_store.append((note, trace))
        self._wake.set()

    def note(self, note: CaptureNote) -> None:
        self._writer.note(self._session.recorder.streams.first_device, note)

    def close(self, timeout_s: float) -> None:
        """A report makes the summaries for which the time was too short."""
        wait_s = timeout_s + _STORING_S if self._to_store or self._to_analyse else _IDLE_END_S
        self._deadline = time.monotonic() + timeout_s
        self._wake.set()
        if self._thread.is_alive():
            self._thread.join(wait_s)

    def _run(self) -> None:
        isolating, poll_s = self._session.warnings.isolating, self._session.system.request_poll_s
        while not self._is_over():
            self._wake.wait(_ANALYSIS_POLL_S if self._to_analyse else poll_s)
            self._wake.clear()
            with isolating("take a request for a capture"):
                self._take_request()
            while self._to_store:
                self._store(*self._to_store[0])
                self._to_store.popleft()
            if self._to_analyse and not self._is_over():
                self._analyse(*self._to_analyse[0])
        if self._analysis is not None:
            self._analysis.close()

    def _is_over(self) -> bool:
        if self._deadline is None or self._to_store:
            return False
        return not self._to_analyse or time.monotonic() > self._deadline

    def _take_request(self) -> None:
        directory = self._writer.run_directory
        if directory is not None and self._deadline is None:
            for request in capture_files.take_requests(directory):
                self._ask(request)

    def _store(self, note: CaptureNote, trace: Path) -> None:
        try:
            stored = self._stored(trace, note.first_step or 0)
        except OSError as error:
            problem = f"its trace could not be stored ({error.strerror or error})"
            say(f"No capture was made: {problem}.")
            self.note(CaptureNote(note.request, problem=problem))
        else:
            say(f"Captured {note.which_steps} in {stored}")
            self.note(note := replace(note, trace=stored.name))
            self._to_analyse.append((note, stored))
        finally:
            shutil.rmtree(trace.parent, ignore_errors=True)

    def _stored(self, trace: Path, first_step: int) -> Path:
        writer, thread = self._writer, self._session.thread
        if writer.run_directory is None and thread is not None:
            thread.catch_up(_FIRST_ENTRY_S)
            writer.flush(_FIRST_ENTRY_S)
        if (directory := writer.run_directory) is None:
            raise OSError("the log cannot be written")
        return capture_files.store_trace(trace, directory, first_step, is_shared=writer.is_shared)

    def _analyse(self, note: CaptureNote, trace: Path) -> None:
        try:
            self._analysis = self._analysis or Analysis(trace, note.steps)
            if not self._analysis.is_done():
                return
            self.note(replace(note, summary=self._analysis.summary()))
        except Exception as error:  # noqa: BLE001 - a report tries again, and says what is wrong
            self.note(replace(note, problem=f"its trace could not be analysed ({error})"))
        if self._analysis is not None:
            self._analysis.close()
        self._analysis = None
        self._to_analyse.popleft()

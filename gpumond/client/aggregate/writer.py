"""The client's way into the log. Nothing here waits for the disk unless asked to."""

import threading
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from gpumond.client.aggregate.runs import JobRuns
from gpumond.client.cuda.streams import Device
from gpumond.client.settings import Settings
from gpumond.client.system import System
from gpumond.client.warnings import say
from gpumond.model.captures import CaptureNote
from gpumond.model.faults import Faults
from gpumond.model.health.heartbeats import Failure, HangEnded, Heartbeat, Stacks
from gpumond.model.points import Ending, OutOfMemory, Point
from gpumond.model.printing.text import counted

if TYPE_CHECKING:
    from gpumond.logs.spool import Spool

_BEATS_HELD = 16
_FIRST_ENTRY_S = 0.4  # writing it tells who else can read the log


class JobWriter:
    """Writes the job's runs, and holds what it is given for as long as they cannot be begun.

    Beginning imports modules and reads /proc, which fails while the program has no descriptor free.
    """

    def __init__(self, system: System, logdir: Path, settings: Settings) -> None:
        self._runs: JobRuns | None = None
        self._system = system
        self._logdir = logdir
        self._settings = settings
        self._faults = Faults(say)
        self._lock = threading.RLock()
        self._held: deque[tuple[float, Callable[[JobRuns], None]]] = deque()
        self._dropped = 0
        self._is_closed = self._is_resting = False
        self.refresh()

    @property
    def spool(self) -> "Spool | None":
        return None if self._runs is None else self._runs.spool

    @property
    def run_directory(self) -> Path | None:
        """Where this process's side files go. None until something has been written."""
        return None if self._runs is None else self._runs.run_directory

    @property
    def is_shared(self) -> bool:
        return self._runs is None or not self._runs.is_private

    def write(
        self, device: Device | None, step: int, scalars: Mapping[str, float], point: Point | None
    ) -> None:
        if point is not None or scalars:
            self._hand_over(lambda runs: runs.write(device, step, scalars, point))

    def note(self, device: Device | None, value: OutOfMemory | CaptureNote) -> None:
        self._hand_over(lambda runs: runs.note(device, value))

    def beat(
        self,
        device: Device | None,
        heartbeat: Heartbeat,
        news: Stacks | HangEnded | None,
        *,
        may_begin: bool,
    ) -> None:
        """A heartbeat alone is not held, where it would take the place of a point."""
        self.refresh()
        if news or (self.spool is not None and self.spool.held < _BEATS_HELD):
            self._hand_over(lambda runs: runs.beat(device, heartbeat, news, may_begin=may_begin))

    def note_failure(self, device: Device | None, failure: Failure) -> None:
        if self._runs is not None and self._runs.is_private is None:
            self.beat(device, Heartbeat(failure.step, failure.region), None, may_begin=True)
            self.flush(_FIRST_ENTRY_S)
        self._hand_over(lambda runs: runs.note_failure(device, failure))

    def end_runs(self, ending: Ending) -> None:
        """What is written next goes to new directories."""
        self._hand_over(lambda runs: runs.end_runs(ending))

    def set_resting(self, is_resting: bool) -> None:
        if is_resting != self._is_resting:
            self._is_resting = is_resting
            self._hand_over(lambda runs: runs.set_resting(is_resting))

    def refresh(self) -> None:
        """Begin the runs if that is still to do, and follow a change of rank."""
        with self._lock:
            if self._runs is None and not self._is_closed:
                self._begin()
            if self._runs is not None:
                self._runs.identity.refresh()
                self._write_held(self._runs)

    def flush(self, timeout_s: float) -> bool:
        """True if all that this writer was ever given is on disk."""
        self.refresh()
        if self.spool is None:
            return not self._held
        return self.spool.flush(timeout_s) and not self.spool.has_lost

    def close(self, timeout_s: float) -> None:
        self.refresh()
        self._is_closed = True
        if self.spool is not None:
            self.spool.close(timeout_s)
        elif self._held:
            lost = counted(len(self._held) + self._dropped, "entry", "entries")
            say(f"{lost} never reached {self._logdir}.")

    def _begin(self) -> None:
        try:
            self._runs = JobRuns(self._system, self._logdir, self._settings)
        except Exception as error:  # noqa: BLE001 - an import may raise anything
            cause = getattr(error, "strerror", None) or repr(error)
            self._faults.begin(
                "begin",
                f"Cannot write to {self._logdir}: {cause}. Holding the logs and trying again.",
            )
        else:
            self._runs.dropped = self._dropped

    def _hand_over(self, write: Callable[[JobRuns], None]) -> None:
        with self._lock:
            self._held.append((self._system.unix_time(), write))
            if self._runs is not None:
                self._write_held(self._runs)
            elif len(self._held) > self._system.held_points:
                self._held.popleft()
                self._dropped += 1

    def _write_held(self, runs: JobRuns) -> None:
        while self._held:
            runs.now, write = self._held.popleft()
            write(runs)

"""Writing logs on a thread of their own, so that nobody waits for the disk."""

import dataclasses
import functools
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path, PurePath

from gpumond.logs.entries import Entry, Record, Run
from gpumond.logs.events import Describe
from gpumond.logs.writer import Rotation, RunWriter
from gpumond.model.faults import Faults, Say
from gpumond.model.printing.text import counted


@dataclass
class _Queue:
    writer: RunWriter
    waiting: deque[tuple[Run, Entry]] = field(default_factory=deque)
    unlogged_drops: int = 0
    failing: bool = False
    released: bool = False


class Spool:
    """A write queue. It holds `capacity` entries for each run while the disk is full, slow or gone.

    Beyond that the oldest are dropped, and counted in `dropped` and in the log.
    `place` may give a run another directory. It is called on the disk's thread, so it may block.
    """

    def __init__(
        self,
        logdir: Path,
        *,
        capacity: int,
        say: Say,
        describe: Describe = lambda tag: "",
        rotation: Rotation | None = None,
        place: Callable[[Run], Run] = lambda run: run,
        retry_s: float = 1.0,
        stall_s: float = 10.0,
    ) -> None:
        self.dropped = 0
        self._logdir = logdir
        self._capacity = capacity
        self._faults = Faults(say)
        self._new_writer = functools.partial(RunWriter, logdir, describe, rotation)
        self._place = place
        self._retry_s = retry_s
        self._stall_s = stall_s
        self._queues: dict[PurePath, _Queue] = {}
        self._changed = threading.Condition()
        self._writing_since: float | None = None
        self._asked = self._served = 0  # passes over the queues: requested, and completed
        self._closing = self._checks_files = False
        self._thread = threading.Thread(target=self._run, name="gpumond-disk", daemon=True)
        self._thread.start()

    def put(self, run: Run, entry: Entry, dropped_before: int = 0) -> None:
        """Queue `entry`, and count those that the caller dropped. Never waits for the disk."""
        with self._changed:
            if run.path not in self._queues:
                self._queues[run.path] = _Queue(self._new_writer())
            queue = self._queues[run.path]
            queue.released = False
            queue.waiting.append((run, entry))
            queue.unlogged_drops += dropped_before
            self.dropped += dropped_before
            self._trim(queue)
            if not queue.failing:
                self._ask()
            since = self._writing_since
        if since is not None and time.monotonic() - since > self._stall_s:
            self._begin_fault("the disk does not answer")

    def release(self, run: Run) -> None:
        """Close the run's file once its entries are written. A later entry begins a new one."""
        with self._changed:
            self._queues[run.path].released = True
            self._ask()

    @property
    def fault(self) -> str | None:
        """Why writing currently fails, or None."""
        return self._faults.get("disk")

    @property
    def held(self) -> int:
        """How many entries have yet to reach the disk."""
        with self._changed:
            being_written = self._writing_since is not None
            return being_written + sum(len(queue.waiting) for queue in self._queues.values())

    @property
    def has_lost(self) -> bool:
        """Whether an entry was dropped, or a file was taken away while it was being written."""
        with self._changed:
            return self.dropped > 0 or any(q.writer.has_lost_file for q in self._queues.values())

    def flush(self, timeout_s: float) -> bool:
        """Try to write all that is held, waiting `timeout_s` at most. True if nothing is left."""
        with self._changed:
            if not self._closing:
                self._checks_files = True
                ticket = self._ask()
                self._changed.wait_for(lambda: self._served >= ticket, timeout_s)
        return self.held == 0

    def close(self, timeout_s: float) -> None:
        """Flush and end the thread. What is still held then counts as dropped."""
        with self._changed:
            if self._closing:
                return
            self._closing = True
            self._ask()
        self._thread.join(timeout_s)
        with self._changed:
            self.dropped += self.held
            for queue in self._queues.values():
                queue.waiting.clear()
        if self.dropped:
            self._faults.begin("loss", f"{self._losses()} never reached {self._logdir}.")

    def _losses(self) -> str:
        return counted(self.dropped, "entry", "entries")

    def _ask(self) -> int:
        self._asked += 1
        self._changed.notify_all()
        return self._asked

    def _trim(self, queue: _Queue) -> None:
        while len(queue.waiting) > self._capacity:
            queue.waiting.popleft()
            queue.unlogged_drops += 1
            self.dropped += 1

    def _run(self) -> None:
        last_pass = failed = False
        while not last_pass:
            with self._changed:
                timeout_s = self._retry_s if failed else None
                self._changed.wait_for(lambda: self._served < self._asked, timeout_s)
                ticket, last_pass, queues = self._asked, self._closing, list(self._queues.values())
                checks_files, self._checks_files = self._checks_files, False
            for queue in queues:
                if checks_files:
                    queue.writer.check()
                self._drain(queue)
                if queue.released and not queue.waiting:
                    queue.writer.close()
            failed = any(queue.failing for queue in queues)
            if not failed:
                dropped = f"{self._losses()} dropped so far"
                self._faults.clear("disk", f"Writing to {self._logdir} again; {dropped}.")
            with self._changed:
                self._served = ticket
                self._changed.notify_all()
        self._close_files()

    def _close_files(self) -> None:
        for queue in list(self._queues.values()):
            queue.writer.close()

    def _drain(self, queue: _Queue) -> None:
        """Write what is waiting now. Entries that arrive meanwhile get the next pass."""
        queue.failing = False
        for _ in range(len(queue.waiting)):
            with self._changed:
                if not queue.waiting:
                    return
                run, entry = queue.waiting.popleft()
                drops, queue.unlogged_drops = queue.unlogged_drops, 0
                began_s = self._writing_since = time.monotonic()
            error = self._try_write(queue.writer, run, entry, drops)
            if time.monotonic() - began_s > self._stall_s:
                self._close_files()  # a network disk may have lost what it held in its cache
            with self._changed:
                self._writing_since = None
                if isinstance(error, OSError):
                    queue.failing = True
                    queue.waiting.appendleft((run, entry))
                    queue.unlogged_drops += drops
                    self._trim(queue)
                elif error is not None:  # the entry is at fault: trying again cannot help
                    queue.unlogged_drops += drops + 1
                    self.dropped += 1
            if isinstance(error, OSError):
                self._begin_fault(error.strerror or str(error))
                return
            if error is not None:
                self._faults.begin(type(error), f"An entry for {run.path} was dropped: {error!r}.")

    def _begin_fault(self, cause: str) -> None:
        message = f"Cannot write to {self._logdir}: {cause}. Holding the logs and trying again."
        self._faults.begin("disk", message)

    def _try_write(self, writer: RunWriter, run: Run, entry: Entry, drops: int) -> Exception | None:
        if drops:
            notes = (*entry.notes, Record("dropped", {"entries": drops}))
            entry = dataclasses.replace(entry, notes=notes)
        try:
            writer.write(self._place(run), entry)
        except Exception as error:  # noqa: BLE001 - one bad entry or run must not stop the rest
            return error
        return None

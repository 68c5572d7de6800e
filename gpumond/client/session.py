"""One process's share of a timer, and how it ends: by `close()`, at exit or in a fork."""

import atexit
import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence

from gpumond.client.endings import ending_of, failure_in, fatal_failure, watch_child
from gpumond.client.failures import OutOfMemoryLog
from gpumond.client.ledger import Ledger
from gpumond.client.recorder import Recorder
from gpumond.client.results import Summary
from gpumond.client.settings import Settings
from gpumond.client.spans import Span, open_chain
from gpumond.client.stepping import Stepper
from gpumond.client.tree import Tree
from gpumond.model.points import Ending

# From the start of a close: until when the GPU is waited for, then our thread, then the disk.
_GPU_UNTIL_S = 3.0
_THREAD_UNTIL_S = 3.7
_DISK_UNTIL_S = 4.5
_RESULTS_WAIT_S = 30.0

_running: set["Session"] = set()
_parents: set["Session"] = set()  # a forked child must not even destroy its parent's CUDA events


class Session:
    def __init__(self, find_settings: Callable[[], Settings]) -> None:
        self._find_settings = find_settings
        self.recorder = Recorder(self._on_start)
        self.stepper = Stepper(self.recorder)
        self.out_of_memory = OutOfMemoryLog(self.recorder)
        self._outlived_id: int | None = None  # holding the error would hold its frames' tensors

    def _on_start(self) -> Settings:
        _running.add(self)
        _close_when_child_ends()
        self.note_going_on()
        return self._find_settings()

    def summary(self) -> Summary:
        ledger = self._settled()
        with ledger.lock:
            return Summary(ledger.totals, ledger.throughput)

    def history(self) -> list[Span]:
        ledger = self._settled()
        with ledger.lock:
            return list(ledger.history)

    def _settled(self) -> Ledger:
        """The ledger, once it has all the regions that have ended."""
        recorder = self.recorder
        if recorder.resolver is not None and not recorder.resolver.catch_up(_RESULTS_WAIT_S):
            recorder.notices.begin(
                "incomplete",
                f"The GPU has not caught up in {_RESULTS_WAIT_S:.0f} s. These results lack the "
                "regions that it has yet to finish.",
            )
        return recorder.ledger

    def reset(self) -> None:
        recorder, now = self.recorder, time.perf_counter()
        recorder.tree = Tree(recorder.notices)
        if recorder.resolver is None:
            with recorder.ledger.lock:
                recorder.ledger.clear(now)
            return
        recorder.send(lambda ledger: ledger.clear(now))
        self.stepper.announce()

    def flush(self) -> bool:
        recorder, until = self.recorder, _deadlines()
        resolver, series = recorder.resolver, recorder.ledger.series
        if resolver is None:
            return True
        caught_up = resolver.catch_up(until(_GPU_UNTIL_S))
        with recorder.notices.isolating("write logs"), recorder.ledger.lock:
            series.write_point()
        written = series.journal is None or series.journal.spool.flush(until(_DISK_UNTIL_S))
        return caught_up and written

    def note_going_on(self) -> None:
        """An error that is being handled now has not ended the run: this is a second try."""
        self._outlived_id = id(sys.exc_info()[1])

    def error_under_way(self) -> BaseException | None:
        """As in a `finally` or an `except` clause, unless that merely ends a loop."""
        error = sys.exc_info()[1]
        ends_loop = isinstance(error, StopIteration | StopAsyncIteration)
        return None if ends_loop or id(error) == self._outlived_id else error

    def close(self, error: BaseException | None = None) -> None:
        """End the step that `step()` left open, write everything, and end the threads."""
        if (failure := failure_in(error) or fatal_failure()) is not None:
            self.note_exit(failure)
        if (step := self.stepper.open_step() or self.stepper.training_step) is not None:
            self.stepper.end_step(step)
        stop_all([self], ending_of(failure))

    def close_soon(self) -> None:
        if self in _running and not sys.is_finalizing():
            with contextlib.suppress(RuntimeError):  # Python is exiting, which closes it too
                threading.Thread(target=self.close, name="gpumond-close").start()

    def disown(self) -> None:
        """In a forked child, where the parent's threads, locks and GPUs are of no use."""
        _parents.add(self)
        self.recorder.ledger.series.pauses.stop()
        for span in open_chain(self.recorder.current.get()):
            span.closed = True

    def note_exit(self, error: BaseException | None) -> None:
        """`steps()` never sees the error that ends its loop, and nothing ends a `step()`."""
        with self.recorder.notices.isolating("end the log"):
            innermost = self.recorder.innermost() or self.stepper.training_step
            if error is not None and not self.out_of_memory.has_seen(error):
                self.out_of_memory.note(error, innermost)
            self.stepper.abandon_step()


def _deadlines() -> Callable[[float], float]:
    began = time.monotonic()
    return lambda limit_s: max(began + limit_s - time.monotonic(), 0.0)


def stop_all(sessions: Sequence[Session], ending: Ending) -> None:
    """Takes under 5 s in all, whatever the GPU and the disk do."""
    until = _deadlines()
    live = [(s, s.recorder.resolver) for s in sessions if s.recorder.resolver is not None]
    for _, resolver in live:
        resolver.catch_up(until(_GPU_UNTIL_S))
    for session, _ in live:
        session.recorder.stop(ending)
        _running.discard(session)
    for _, resolver in live:
        resolver.join(until(_THREAD_UNTIL_S))
    for session, _ in live:
        if (journal := session.recorder.ledger.series.journal) is not None:
            journal.spool.close(until(_DISK_UNTIL_S))


def _at_exit() -> None:
    # Before Python 3.13, a child of multiprocessing comes here with its error under way.
    failure, sessions = failure_in(sys.exc_info()[1]) or fatal_failure(), list(_running)
    for session in sessions:
        session.note_exit(failure)
    stop_all(sessions, ending_of(failure))


def _close_when_child_ends(_: object = None) -> None:
    """multiprocessing's forked children leave by `os._exit`, which skips `atexit`."""
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing is None:
        return
    is_importing = getattr(multiprocessing.current_process(), "_inheriting", False)
    if is_importing or multiprocessing.parent_process() is not None:
        from multiprocessing import util

        watch_child()
        if is_importing:  # a child that has imported its script may yet drop all finalizers
            util.register_after_fork(util, _close_when_child_ends)
        else:
            util.Finalize(None, _at_exit, exitpriority=100)


def _after_fork() -> None:
    _parents.update(_running)
    _running.clear()


atexit.register(_at_exit)  # at import, so that it runs after the program's own handlers
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)

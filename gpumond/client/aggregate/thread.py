"""The thread that runs the consumer, and the ways to wait for it."""

import threading
import time
from collections.abc import Callable

from gpumond.client.aggregate.consumer import Consumer
from gpumond.client.process.signals import signals_blocked
from gpumond.client.record.queue import MarkQueue
from gpumond.client.warnings import Warnings

_GIVE_WAY_EVERY = 128  # regions that end while the thread has been woken and has not run
_GIVE_WAY_S = 0.02
_SHORTEST_NAP_S = 0.0005
_LONGEST_NAP_S = 0.02


class ConsumerThread:
    """It makes a pass every `poll_s`, and sooner when it is asked to or the queue grows."""

    def __init__(
        self, consumer: Consumer, queue: MarkQueue, warnings: Warnings, poll_s: float
    ) -> None:
        self._consumer = consumer
        self._queue = queue
        self._warnings = warnings
        self._poll_s = poll_s
        self._wake = threading.Event()
        self._passed = threading.Condition()
        self._asked = self._served = 0
        self._last_forced_pass = 0.0
        self._at_end: Callable[[], None] | None = None
        self._thread = threading.Thread(target=self._run, name="gpumond-consumer", daemon=True)

    def start(self) -> None:
        with signals_blocked():
            self._thread.start()

    def hurry(self, is_outside_capture: bool) -> None:
        """From a thread of the program that has found no room in the queue."""
        if self._consumer.is_relaxed is False:
            # Events are then safe to query only while the program stands still.
            if is_outside_capture and time.monotonic() - self._last_forced_pass > self._poll_s:
                self._last_forced_pass = time.monotonic()
                self.run_pass(self._poll_s)
            return
        self._queue.room = _GIVE_WAY_EVERY
        if self._wake.is_set():
            # A thread that lets go of the GIL only briefly starves ours, and both burn CPU on it.
            with self._passed:
                self._passed.wait(_GIVE_WAY_S)
        else:
            self._wake.set()

    def run_pass(self, timeout_s: float) -> None:
        """Have the thread look at all that is queued now."""
        with self._passed:
            self._asked = ticket = self._asked + 1
            self._wake.set()
            self._passed.wait_for(
                lambda: self._served >= ticket or not self._thread.is_alive(), timeout_s
            )

    def wait(self, is_over: Callable[[], bool], timeout_s: float) -> bool:
        """Ask for passes until `is_over()`."""
        deadline, nap_s = time.monotonic() + timeout_s, _SHORTEST_NAP_S
        while not is_over():
            self.run_pass(min(max(deadline - time.monotonic(), 0.0), 1.0))
            if is_over():
                break
            if time.monotonic() >= deadline or not self._thread.is_alive():
                return False
            time.sleep(nap_s)
            nap_s = min(nap_s * 1.2, _LONGEST_NAP_S)
        return True

    def catch_up(self, timeout_s: float) -> bool:
        """Wait until all the regions that have ended are in the results."""
        self._queue.marks.append(reached := threading.Event())
        return self.wait(reached.is_set, timeout_s)

    def stop(self, at_end: Callable[[], None]) -> None:
        """Have the thread make a last pass, call `at_end`, and end. It does not wait."""
        self._at_end = at_end
        self._wake.set()

    def join(self, timeout_s: float) -> None:
        if self._thread.is_alive():
            self._thread.join(timeout_s)

    def _run(self) -> None:
        at_end = None
        with self._consumer.on_this_thread():
            while at_end is None:
                self._wake.wait(self._poll_s)
                self._wake.clear()
                ticket, at_end = self._asked, self._at_end
                with self._warnings.isolating("keep statistics"):
                    self._consumer.consume(
                        program_waits=ticket > self._served, is_last=at_end is not None
                    )
                with self._passed:
                    self._served = ticket
                    self._passed.notify_all()
            with self._warnings.isolating("end the log"):
                at_end()

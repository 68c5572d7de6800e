"""The thread that waits for the GPU, so that the program never does."""

import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from typing import Any

from gpumond.client import driver
from gpumond.client.gpu_clock import GpuClock
from gpumond.client.gpus import Gpu, Gpus
from gpumond.client.ledger import Errand, Ledger
from gpumond.client.notices import Notices
from gpumond.client.spans import Span
from gpumond.client.tree import Node
from gpumond.model.points import Ending

POLL_S = 0.3
WAKE_AT = 512  # queued spans. From 700 new objects on, we would set off garbage collections
MAX_QUEUED = 32_768
MAX_PENDING = 16_384  # spans that the GPU has yet to reach

_GIVE_WAY_AT = WAKE_AT + 16
_GIVE_WAY_S = 0.02
_SHORTEST_NAP_S = 0.0005
_LONGEST_NAP_S = 0.02


class Resolver:
    """Polls events, and hands spans to the ledger in the order in which they ended."""

    def __init__(self, ledger: Ledger, gpus: Gpus, notices: Notices) -> None:
        self.queue: deque[Span | Errand] = deque()
        self.wake_at = WAKE_AT
        self._ledger = ledger
        self._gpus = gpus
        self._notices = notices
        self._clocks: dict[Gpu, GpuClock] = {}
        self._pending: list[Any] = []  # spans, and errands among them
        self._unqueued: Counter[Node] = Counter()
        self._relaxed: bool | None = None
        self._wake = threading.Event()
        self._passed = threading.Condition()
        self._asked = self._served = 0
        self._boundary_pass_at = 0.0
        self._ending: Ending | None = None
        self._thread = threading.Thread(target=self._run, name="gpumond-resolver", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def relieve(self, span: Span) -> None:
        """Queue `span` when the queue has reached `wake_at`."""
        if len(self.queue) >= MAX_QUEUED:
            span.give_up_gpu_time()
            with self._passed:
                self._unqueued[span.node] += 1
            self._notices.begin(
                "queue", f"{MAX_QUEUED} regions wait to be read. Further ones are only counted."
            )
            return
        self.queue.append(span)
        if not self.wake_at and span.end_event is not None:
            self._pass_at_boundary()
        elif len(self.queue) > WAKE_AT and not self._wake.is_set():
            self._wake.set()
        elif len(self.queue) % _GIVE_WAY_AT == 0:
            # A thread that lets go of the GIL only briefly starves ours, and both burn CPU on it.
            with self._passed:
                self._passed.wait(_GIVE_WAY_S)

    def run_pass(self, timeout_s: float) -> None:
        """Have the thread look at all that is queued now."""
        with self._passed:
            self._asked = ticket = self._asked + 1
            self._wake.set()
            self._passed.wait_for(
                lambda: self._served >= ticket or not self._thread.is_alive(), timeout_s
            )

    def wait(self, is_over: Callable[[], bool], timeout_s: float) -> bool:
        """Ask for passes until `is_over()`. Unlike `Event.synchronize()`, it spins no core."""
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
        """Wait until the ledger has all the spans that have ended."""
        reached = threading.Event()
        self.queue.append(Errand(lambda ledger: reached.set()))
        return self.wait(reached.is_set, timeout_s)

    def stop(self, ending: Ending) -> None:
        """Have the thread hand over all it holds, finished or not, end the log, and end."""
        self._ending = ending
        self._wake.set()

    def join(self, timeout_s: float) -> None:
        if self._thread.is_alive():
            self._thread.join(timeout_s)

    def _pass_at_boundary(self) -> None:
        """Without relaxed mode, events are safe to query only while the program stands still."""
        now = time.monotonic()
        if now - self._boundary_pass_at > POLL_S:
            self._boundary_pass_at = now
            self.run_pass(POLL_S)

    def _run(self) -> None:
        ending = None
        while ending is None:
            self._wake.wait(POLL_S)
            self._wake.clear()
            ticket, ending = self._asked, self._ending
            with self._notices.isolating("keep statistics"):
                self._pass(asked=ticket > self._served, last=ending is not None)
            with self._passed:
                self._served = ticket
                self._passed.notify_all()
        with self._notices.isolating("end the log"), self._ledger.lock:
            self._ledger.series.close(ending)

    def _pass(self, *, asked: bool, last: bool) -> None:
        take = self.queue.popleft
        self._pending += [take() for _ in range(len(self.queue))]
        self._read_events(asked)
        if last or len(self._pending) > MAX_PENDING:
            self._give_up(self._pending if last else self._pending[:-MAX_PENDING])
        unread = (n for n, item in enumerate(self._pending) if item.end_event is not None)
        first_unread = next(unread, len(self._pending))
        ready, self._pending = self._pending[:first_unread], self._pending[first_unread:]
        with self._passed:
            unqueued, self._unqueued = self._unqueued, Counter()
        with self._ledger.lock:
            for node, calls in unqueued.items():
                self._ledger.add_calls(node, calls)
            self._ledger.take(ready)
            self._ledger.series.tick()

    def _read_events(self, asked: bool) -> None:
        for gpu in list(self._gpus.used.values()):
            if self._relaxed is None:
                self._relaxed = driver.relax_this_thread()
                self.wake_at = WAKE_AT if self._relaxed else 0
            if not (self._relaxed or asked):
                return
            spans = [
                item for item in self._pending if item.end_event is not None and item.gpu is gpu
            ]
            try:
                if gpu not in self._clocks:
                    self._clocks[gpu] = GpuClock(gpu)
                self._clocks[gpu].read(spans, with_lag=self._relaxed)
            except Exception as error:  # noqa: BLE001 - after a device-side assert, all calls raise
                self._notices.failed("read GPU times", error)
                for span in spans:
                    span.give_up_gpu_time()

    def _give_up(self, items: list[Any]) -> None:
        for item in items:
            if item.end_event is not None:
                item.give_up_gpu_time()
                self._notices.begin(
                    "pending",
                    "The GPU is too far behind, or hangs. The regions that it has not finished "
                    "are counted with their host time only.",
                )

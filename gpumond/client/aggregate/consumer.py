"""The one consumer of marks: it reads the GPU's events, finishes regions and has them summed."""

import contextlib
import itertools
import math
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from gpumond.client.aggregate.aggregator import Aggregator
from gpumond.client.aggregate.gpu_times import StreamReader
from gpumond.client.cuda.clocks import Anchors
from gpumond.client.cuda.streams import Device, Stream, Streams
from gpumond.client.record.marks import Mark
from gpumond.client.record.queue import MarkQueue
from gpumond.client.system import System
from gpumond.client.warnings import Warnings


class Consumer:
    """It runs on one thread at a time, and polls events, since waiting for one spins a core."""

    def __init__(
        self,
        system: System,
        queue: MarkQueue,
        streams: Streams,
        aggregator: Aggregator,
        warnings: Warnings,
        is_resting: Callable[[], bool],
    ) -> None:
        self.is_relaxed: bool | None = None  # whether its thread may query events at any time
        self._system = system
        self._queue = queue
        self._streams = streams
        self._aggregator = aggregator
        self._warnings = warnings
        self._is_resting = is_resting
        self._in_use = threading.Lock()
        self._pending: deque[Mark] = deque()  # taken, and held until the GPU has reached them
        self._readers: dict[Stream, StreamReader] = {}
        self._anchors: dict[Device, Anchors] = {}

    @contextlib.contextmanager
    def on_this_thread(self) -> Iterator[None]:
        """A thread that hung in the driver may still be at work when the next one starts."""
        with self._in_use:
            self.is_relaxed = None
            yield

    def consume(self, *, program_waits: bool, is_last: bool) -> None:
        """Take all the marks so far. The last time, do without the times that the GPU owes."""
        pending = self._pending
        self._queue.room = 0 if is_last or self.is_relaxed is False else self._system.wake_at
        pending += self._queue.take()
        for stream in list(self._streams.found.values()):
            if stream.marks:
                self._read(stream, program_waits)
        self._aggregate()
        excess = len(pending) - (0 if is_last else self._system.max_pending)
        if excess > 0:
            ends: list[Any] = [m for m in itertools.islice(pending, excess) if type(m) is tuple]
            self._give_up(max([end[1] for end in ends], default=-math.inf))

    def _read(self, stream: Stream, program_waits: bool) -> None:
        device = stream.device
        if stream not in self._readers:
            self._readers[stream] = StreamReader(stream)
            self._anchors.setdefault(device, Anchors(device, self._system.clock))
        if self.is_relaxed is None:
            self.is_relaxed = device.api.driver.relax_this_thread()
        if not self.is_relaxed:  # a query now could destroy a graph capture
            self._queue.room = 0
            if not program_waits:
                return
        try:
            with device.api.torch_cuda.device(device.index):  # or a context opens on GPU 0
                anchor = self._anchors[device].recent() if self.is_relaxed else None
                self._readers[stream].read(anchor)
        except Exception as error:  # noqa: BLE001 - after a device-side assert, all calls raise
            self._warnings.failed("read GPU times", error)
            self._readers[stream].give_up(math.inf)

    def _aggregate(self) -> None:
        aggregator = self._aggregator
        with aggregator.lock:
            aggregator.points.window.add_calls(self._queue.take_overflow())
            aggregator.take(self._pending)
            if (writer := aggregator.points.writer) is not None:
                writer.refresh()
                writer.set_resting(self._is_resting())
            aggregator.points.write_if_overdue()

    def _give_up(self, until: float) -> None:
        for reader in self._readers.values():
            if reader.give_up(until):
                self._warnings.begin(
                    "pending",
                    "The GPU is too far behind, or hangs. The regions that it has not finished "
                    "are counted with their host time only.",
                )
        self._aggregate()

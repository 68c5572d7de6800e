"""Telling work that is getting on from a hang, while no region begins or ends.

Using the CPU is no proof: a thread that waits for the GPU spins, and so does an endless loop.
"""

import contextlib
import ctypes
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from gpumond.client.cuda import flight_recorder
from gpumond.client.cuda.streams import Stream, Streams
from gpumond.client.cuda.torch_calls import distributed_rank
from gpumond.client.probes.calls import Calls, batches_taken, calls_of, program_threads
from gpumond.model.health.heartbeats import Collective, Wait

_BUSY_SHARE = 0.05  # of a core
_IO_BYTES_PER_S = 100_000  # more than logs and progress bars write


@dataclass(frozen=True)
class Activity:
    """One look at the thread that trains, and at its process."""

    at: float
    calls: Calls
    counts: tuple[object, ...]  # of batches, collectives and allocations on the GPU
    thread_cpu_s: float
    cpu_s: float  # of all the program's threads and children
    io_bytes: int
    gpu_drained: bool | None


class ActivityProbe:
    """It is used on one thread, which it puts in the relaxed capture mode."""

    def __init__(self, streams: Streams, clock: Callable[[], float]) -> None:
        self.latest: Activity | None = None
        self._streams = streams
        self._clock = clock
        self._own_io_bytes: dict[threading.Thread, int] = {}  # of those that have ended too
        self._recorded: tuple[object, list[Collective]] = None, []

    def is_getting_on(self, thread: int, *, in_step: bool, in_phase: bool) -> bool:
        """Since the last call. False if `latest` has been cleared since."""
        before, now = self.latest, self._look(thread)
        self.latest = now
        if before is None:
            return False
        span_s = now.at - before.at
        if now.counts != before.counts or now.io_bytes - before.io_bytes > _IO_BYTES_PER_S * span_s:
            return True
        wait = self.wait_of(now)
        if wait is not None and (in_step or wait != "loader"):
            return False
        is_busy = now.cpu_s - before.cpu_s > _BUSY_SHARE * span_s
        if in_phase and wait is None:
            return is_busy or now.thread_cpu_s > before.thread_cpu_s
        if not in_step or now.calls.is_compiling or now.calls.region is not None:
            return is_busy
        return is_busy and [c.code for c in now.calls] != [c.code for c in before.calls]

    def wait_of(self, activity: Activity) -> Wait | None:
        calls = activity.calls
        if calls.is_in_rendezvous:
            return "rendezvous"
        if calls.is_in_collective:
            return "collective"
        if calls.is_fetching:
            return "loader"
        if any(not collective.is_done for collective in self.collectives()):
            return "collective"
        return "gpu" if activity.gpu_drained is False else None

    def collectives(self) -> list[Collective]:
        counts = flight_recorder.collective_counts()
        if counts != self._recorded[0] and self._may_query():
            self._recorded = counts, flight_recorder.recorded_collectives()
        return self._recorded[1]

    def lacks_flight_recorder(self) -> bool:
        return distributed_rank() is not None and not self.collectives()

    def _look(self, thread: int) -> Activity:
        by_ident = {each.ident: _cpu_s(each) for each in program_threads()}
        children_cpu_s, children_io_bytes = _use_by_children()
        program_io_bytes = self._program_io_bytes() + children_io_bytes
        counts = batches_taken(thread), flight_recorder.collective_counts(), self._allocations()
        return Activity(
            at=self._clock(),
            calls=calls_of(thread),
            counts=counts,
            thread_cpu_s=by_ident.get(thread, 0.0),
            cpu_s=sum(by_ident.values()) + children_cpu_s,
            io_bytes=program_io_bytes,
            gpu_drained=self._is_gpu_drained(),
        )

    def _program_io_bytes(self) -> int:
        """Our own threads write the log, and read all of /proc to find the children."""
        for thread in set(threading.enumerate()) - set(program_threads()):
            with contextlib.suppress(OSError):
                self._own_io_bytes[thread] = _thread_io_bytes(thread)
        return _io_bytes() - sum(self._own_io_bytes.values())

    def _allocations(self) -> list[int]:
        devices = list(self._streams.devices.values())
        stats = (device.api.memory_stats(device.index) for device in devices)
        return [each["allocated_bytes"]["all"].get("allocated", 0) for each in stats]

    def _may_query(self) -> bool:
        device = self._streams.first_device
        return device is None or device.api.driver.relax_this_thread()

    def _is_gpu_drained(self) -> bool | None:
        """Of the streams that regions were timed on. None where that cannot be asked."""
        streams = list(self._streams.found.values())
        if not streams or not self._may_query():
            return None
        with contextlib.suppress(RuntimeError):  # after a fault on the GPU, all calls raise
            return all(map(_is_drained, streams))
        return None


def _is_drained(stream: Stream) -> bool:
    """A stream that is being captured has no queue, and a query would destroy the capture."""
    api, handle = stream.device.api, stream.torch_stream.cuda_stream
    with api.torch_cuda.device(stream.device.index):  # or a context opens on GPU 0
        if handle and api.driver.is_capturing(ctypes.c_void_p(handle)) is not False:
            return True
        return bool(stream.torch_stream.query())


def _cpu_s(thread: threading.Thread) -> float:
    """`pthread_getcpuclockid` gives the same clock, but crashes on a thread that has just ended."""
    if sys.platform != "linux":
        return time.process_time() if thread is threading.main_thread() else 0.0
    with contextlib.suppress(OSError, TypeError):
        return time.clock_gettime(~thread.native_id << 3 | 6)  # type: ignore[operator]
    return 0.0


def _use_by_children() -> tuple[float, int]:
    """Their CPU seconds, and the bytes that they have read and written."""
    import psutil  # a timer that does not log is spared the import

    cpu_s, io_bytes = 0.0, 0
    with contextlib.suppress(psutil.Error, OSError):
        process = psutil.Process()
        cpu_s += sum(process.cpu_times()[2:4])
        for child in process.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                cpu_s += sum(child.cpu_times()[:4])
            io_bytes += _io_bytes(child.pid)
    return cpu_s, io_bytes


def _io_bytes(pid: int | None = None) -> int:
    """The counts of characters rise only when a call returns, and the others during it."""
    import psutil

    with contextlib.suppress(psutil.Error, OSError, AttributeError, ValueError):
        io = psutil.Process(pid).io_counters()
        characters = getattr(io, "read_chars", 0) + getattr(io, "write_chars", 0)
        return int(io.read_bytes + io.write_bytes + characters)
    return 0


def _thread_io_bytes(thread: threading.Thread) -> int:
    with open(f"/proc/self/task/{thread.native_id}/io", "rb") as file:
        counts = dict(line.split(b":") for line in file)
    return sum(int(counts[name]) for name in (b"rchar", b"wchar", b"read_bytes", b"write_bytes"))

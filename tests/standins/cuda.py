"""A stand-in for torch.cuda and the CUDA driver, whose events complete late.

Each stream has a timeline on the host's clock: `launch` queues work, and an event is reached once
all before it is done. It is as strict as the real thing: touching a device opens a context there,
and a query from a thread that is not in relaxed mode destroys a capture.
"""

import contextlib
import math
import threading
import time
import types
import weakref

from gpumond.client.cuda.api import CudaApi
from gpumond.client.system import SYSTEM

MIB = 2**20
INVALID_HANDLE, NOT_READY = 400, 600


class OutOfMemoryError(RuntimeError):
    pass


class Stream:
    def __init__(self, device_index, handle, cuda):
        self._cuda = cuda
        self.device_index, self.cuda_stream = device_index, handle
        self.busy_until = 0.0
        self.capturing = False
        self.held = False  # nothing on it completes

    def query(self):
        self._cuda.touch(self._cuda.current_device())
        is_relaxed = getattr(self._cuda.thread, "relaxed", False)
        if self.capturing or (self._cuda.captures and not is_relaxed):
            self._cuda.violations.append("a query destroyed a capture")
        return not self.held and self._cuda.clock() >= self.busy_until


class Event:
    def __init__(self, cuda):
        self._cuda = cuda
        self._stream = None
        cuda.events_made += 1
        self.cuda_event = id(self)
        cuda.events[self.cuda_event] = self

    def record(self, stream):
        self._cuda.touch(stream.device_index)
        if stream.capturing or (self._stream and self._stream.device_index != stream.device_index):
            self._cuda.violations.append("an event was recorded in a capture or on another device")
        self._stream, self._held = stream, stream.held
        self._reached_at = stream.busy_until = max(stream.busy_until, self._cuda.clock())

    def query(self):
        self._cuda.touch(self._cuda.current_device())
        if self._cuda.captures and not getattr(self._cuda.thread, "relaxed", False):
            self._cuda.violations.append("a query destroyed a capture")
        return not (self._held and self._stream.held) and self._cuda.clock() >= self._reached_at

    def elapsed_time(self, end):
        if not (self.query() and end.query()):
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return (end._reached_at - self._reached_at) * 1e3


class Cuda:
    """Plays `torch.cuda`. Device 0 is in use from the start unless `in_use` says otherwise."""

    def __init__(self, devices=2, in_use=(0,), clock=time.perf_counter):
        self.clock = clock
        self.contexts = set(in_use)
        self.violations = []
        self.events = weakref.WeakValueDictionary()
        self.error = None  # what every call raises, as after a device-side assert
        self.events_made = self.stats_read = self.peak_resets = self.captures = self.retries = 0
        self.backend = "native"
        self.thread = threading.local()
        self._streams = [Stream(index, 0, self) for index in range(devices)]
        self._handles = {}
        self._bytes = [{"current": 0, "peak": 0, "allocated": 0} for _ in range(devices)]

    def finder(self, *, private_calls=True, with_driver=True):
        """What a System takes as `find_cuda`."""
        private = {
            "_cuda_getDevice": self.current_device,
            "_cuda_getCurrentRawStream": lambda index: self.current_stream(index).cuda_stream,
            "_cuda_hasPrimaryContext": self.contexts.__contains__,
            "_cuda_memoryStats": self.memory_stats_as_nested_dict,
            "_CudaEventBase": self.Event,
        }
        bindings = types.SimpleNamespace(**(private if private_calls else {}))
        torch = types.SimpleNamespace(cuda=self, _C=bindings)
        api = CudaApi(torch, _Driver(self) if with_driver else None)
        return lambda: api if self.contexts else None

    def install(self, patch, **options):
        """Be the GPU of all timers. `patch` is `monkeypatch.setattr`, or `setattr` in a program."""
        patch(SYSTEM, "find_cuda", self.finder(**options))
        return self

    # What a program does

    def launch(self, ms, stream=None):
        stream = stream or self.current_stream()
        self.touch(stream.device_index)
        stream.busy_until = max(stream.busy_until, self.clock()) + ms / 1e3

    def allocate(self, mib, index=0):
        """A negative amount frees."""
        counters = self._bytes[index]
        counters["current"] += mib * MIB
        counters["allocated"] += max(mib, 0) * MIB
        counters["peak"] = max(counters["peak"], counters["current"])

    def Stream(self, index=0):
        handle = len(self._handles) + 1
        stream = self._handles[handle] = Stream(index, handle, self)
        return stream

    @contextlib.contextmanager
    def stream(self, stream):
        before, self.thread.stream = getattr(self.thread, "stream", None), stream
        yield
        self.thread.stream = before

    @contextlib.contextmanager
    def capture(self):
        stream = self.Stream()
        with self.stream(stream):
            stream.capturing, self.captures = True, self.captures + 1
            yield stream
            stream.capturing, self.captures = False, self.captures - 1

    @contextlib.contextmanager
    def holding(self, stream=None):
        """No event that is recorded in here completes until the block ends."""
        stream = stream or self.current_stream()
        stream.held = True
        try:
            yield
        finally:
            stream.held = False

    def hang(self):
        self.current_stream().busy_until = math.inf

    def touch(self, index):
        if self.error is not None:
            raise self.error
        self.contexts.add(index)

    # What the client calls

    def synchronize(self, index):
        time.sleep(max(self._streams[index].busy_until - self.clock(), 0))

    def device_count(self):
        return len(self._streams)

    def current_device(self):
        return getattr(self.thread, "device", 0)

    @contextlib.contextmanager
    def device(self, index):
        before, self.thread.device = self.current_device(), index
        try:
            yield
        finally:
            self.thread.device = before

    def current_stream(self, index=None):
        index = self.current_device() if index is None else index
        stream = getattr(self.thread, "stream", None)
        return stream if stream and stream.device_index == index else self._streams[index]

    def is_current_stream_capturing(self):
        return self.current_stream().capturing

    def get_device_properties(self, index):
        uuid = uuid_of(index).removeprefix("GPU-")
        return types.SimpleNamespace(name="Stand-in", uuid=uuid, total_memory=81_920 * MIB)

    def Event(self, enable_timing):
        return Event(self)

    def ExternalStream(self, handle, device):
        return self._handles[handle]

    def memory_reserved(self, index):
        return MIB * (index in self.contexts)

    def get_allocator_backend(self):
        return self.backend

    def memory_stats_as_nested_dict(self, index):
        self.stats_read += 1
        uncounted = {} if self.backend == "native" else {"allocated": 0}
        return {
            "allocated_bytes": {"all": self._bytes[index] | uncounted},
            "reserved_bytes": {"all": {"current": self._bytes[index]["peak"]}},
            "num_alloc_retries": self.retries,
            "num_ooms": 0,
        }

    def reset_peak_memory_stats(self, index):
        self.peak_resets += 1
        self._bytes[index]["peak"] = self._bytes[index]["current"]


def uuid_of(index):
    return f"GPU-0000000{index}-aaaa-bbbb-cccc-dddddddddddd"


class _Driver:
    def __init__(self, cuda):
        self._cuda = cuda

    def cuEventRecord(self, event, handle):
        """Without a handle, it means the default stream of the thread's current device."""
        cuda = self._cuda
        event = cuda.events[event.value]
        stream = cuda._handles.get(handle.value) or cuda._streams[cuda.current_device()]
        if cuda.error is not None or stream.device_index != event._stream.device_index:
            return INVALID_HANDLE
        event.record(stream)
        return 0

    def cuEventElapsedTime_v2(self, result, start, end):
        """It tells of no fault: the events just stay unreached."""
        start, end = self._cuda.events[start.value], self._cuda.events[end.value]
        if self._cuda.error is not None or not (start.query() and end.query()):
            return NOT_READY
        result._obj.value = start.elapsed_time(end)
        return 0

    def cuThreadExchangeStreamCaptureMode(self, mode):
        self._cuda.thread.relaxed = mode.contents.value == 2
        return 0

    def cuStreamIsCapturing(self, handle, status):
        status.contents.value = self._cuda._handles[handle.value].capturing
        return 0

    def cuDeviceGet(self, device, index):
        device.contents.value = index
        return 0

    def cuDevicePrimaryCtxRetain(self, context, device):
        self._cuda.touch(device.value)
        context.contents.value = device.value + 1
        return 0

    def cuCtxSetCurrent(self, context):
        self._cuda.thread.context = context.value
        return 0

    def cuStreamCreate(self, handle, flags):
        handle.contents.value = self._cuda.Stream(self._cuda.thread.context - 1).cuda_stream
        return 0

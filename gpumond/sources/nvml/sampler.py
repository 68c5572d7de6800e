"""The sampling thread of one card, or of one MIG instance."""

import dataclasses
import threading
from abc import ABC, abstractmethod

import pynvml

from gpumond.model.samples import Gpu
from gpumond.sources.nvml.calls import GpuLostError, Handle, ReadGuard, explain, handle_of
from gpumond.sources.nvml.meters import instance_meters, meters
from gpumond.sources.nvml.mig import find_instance, instances_on, is_handle_of, is_in_mig_mode
from gpumond.sources.nvml.reader import GpuReader
from gpumond.sources.nvml.xids import XidListener
from gpumond.sources.schedule import POLL_S, SHORTEST_SPAN_S, SLOW_S, RateLimiter, Schedule, now
from gpumond.sources.source import Deliver, GpuReading, Inventory, LayoutChanged, SourceOptions


class _RemovedError(Exception):
    """The MIG instance no longer exists."""


class Sampler(ABC):
    def __init__(
        self,
        gpu: Gpu,
        inventory: Inventory,
        options: SourceOptions,
        schedule: Schedule,
        deliver: Deliver,
        stop: threading.Event,
    ) -> None:
        self._gpu = gpu
        self._inventory = inventory
        self._options = options
        self._schedule = schedule
        self._deliver = deliver
        self._stop = stop

    def run(self) -> None:
        while not self._stop.is_set():
            try:
                self._sample_while_healthy()
            except GpuLostError as error:
                self._report_loss(str(error))
            except pynvml.NVMLError as error:
                self._report_loss(explain(error))
            except _RemovedError:
                self._deliver(LayoutChanged(removed=(self._gpu.key,)))
                return

    @abstractmethod
    def _open(self) -> GpuReader:
        """Find the device, and begin an interval."""

    @abstractmethod
    def _is_same_device(self) -> bool:
        """Whether all that was read since `_open` is of this device."""

    def _deliver_reading(self, reading: GpuReading) -> None:
        self._deliver(reading)

    def _sample_while_healthy(self) -> None:
        """Returns after a hang, a sleep or a blank reading, to start afresh."""
        schedule = self._schedule
        reader = self._open()
        tick, due_s = schedule.first_tick()
        while self._poll_until(reader, due_s):
            tick = max(tick, schedule.last_tick(now()))  # skip what was missed: no burst
            listing, reading = reader.list_processes(), reader.finish(tick)
            if not self._is_same_device() or now() - due_s > schedule.grace_s:
                return
            if listing:
                self._deliver(listing)
            self._deliver_reading(reading)
            if not reading.values or self._stop.is_set():
                return
            tick += 1
            due_s = schedule.due(tick)

    def _poll_until(self, reader: GpuReader, due_s: float) -> bool:
        """False if there is nothing to report: too little time has passed, or too much."""
        schedule = self._schedule
        while True:
            wake_s = min(schedule.next_poll(now()), due_s)
            stopping = self._stop.wait(wake_s - now())
            if stopping or due_s - now() < min(POLL_S, schedule.interval_s) / 100:
                return not stopping or now() - reader.began_s > SHORTEST_SPAN_S
            reader.poll()
            if schedule.interval_s > SLOW_S and (listing := reader.list_processes()):
                if not self._is_same_device():
                    return False
                self._deliver(listing)
            if now() - wake_s > schedule.grace_s:
                return False

    def _report_loss(self, cause: str) -> None:
        tick, due_s = self._schedule.first_tick()
        if not self._stop.wait(due_s - now()):
            span_s = self._schedule.interval_s
            self._deliver(GpuReading(self._gpu.key, tick, span_s, failing={"GPU": cause}))


class CardSampler(Sampler):
    """A card's sampler. It also counts Xids, and looks out for a change of the MIG layout."""

    def __init__(
        self,
        gpu: Gpu,
        inventory: Inventory,
        options: SourceOptions,
        schedule: Schedule,
        deliver: Deliver,
        stop: threading.Event,
    ) -> None:
        super().__init__(gpu, inventory, options, schedule, deliver, stop)
        self.xids = XidListener(gpu, inventory.gpus, deliver)
        self._handle: Handle = None
        self._layout_limiter = RateLimiter(SLOW_S)
        self._guard = ReadGuard()

    def _open(self) -> GpuReader:
        handle = self._handle = handle_of(self._gpu.uuid, self._inventory.gpus)
        return GpuReader(self._gpu.key, handle, meters(handle, self._options), self._options)

    def _is_same_device(self) -> bool:
        return True

    def _deliver_reading(self, reading: GpuReading) -> None:
        self._deliver(self._with_xids(reading))
        if self._layout_limiter.is_due() and self._guard.attempt("MIG", self._has_new_layout):
            self._deliver(LayoutChanged())

    def _has_new_layout(self) -> bool:
        if is_in_mig_mode(self._handle) != self._gpu.mig:
            return True
        if not self._gpu.mig:
            return False
        known = {gpu.key for gpu in self._inventory.instances.get(self._gpu.uuid or "", ())}
        return known != {gpu.key for gpu in instances_on(self._gpu, self._handle)}

    def _with_xids(self, reading: GpuReading) -> GpuReading:
        """Adds an Xid count of 0 if we listened for the whole interval. The daemon adds to it."""
        if self.xids.problem:
            unsupported = {**reading.unsupported, "Xid events": self.xids.problem}
            return dataclasses.replace(reading, unsupported=unsupported)
        if not reading.values:
            return reading
        span_s = self._schedule.interval_s if reading.first and reading.tick else reading.span_s
        heard_all = now() - self.xids.listening_since_s > span_s - SHORTEST_SPAN_S
        values = {**reading.values, "health/xid": 0} if heard_all else reading.values
        methods = {**reading.methods, "health/xid": "driver events"}
        return dataclasses.replace(reading, values=values, methods=methods)


class InstanceSampler(Sampler):
    """A MIG instance's sampler. It ends when the instance is destroyed."""

    _handle: Handle = None

    def _open(self) -> GpuReader:
        gpu, instance = self._gpu, self._gpu.instance
        assert instance
        card = handle_of(instance.card_uuid, self._inventory.gpus)
        self._handle = find_instance(gpu, card)
        if self._handle is None:
            raise _RemovedError
        own_meters = instance_meters(card, self._handle, instance.gpu_instance, self._options)
        return GpuReader(gpu.key, self._handle, own_meters, self._options)

    def _is_same_device(self) -> bool:
        return is_handle_of(self._gpu, self._handle)

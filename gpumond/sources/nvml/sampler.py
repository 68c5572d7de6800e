"""One GPU's sampling thread."""

import dataclasses
import threading

from gpumond.model.samples import Gpu
from gpumond.sources.nvml.calls import GpuLostError, handle_of
from gpumond.sources.nvml.reader import GpuReader
from gpumond.sources.nvml.xids import XidListener
from gpumond.sources.schedule import POLL_S, SHORTEST_SPAN_S, SLOW_S, Schedule, now
from gpumond.sources.source import Deliver, GpuReading, SourceOptions


class GpuSampler:
    def __init__(
        self,
        gpu: Gpu,
        options: SourceOptions,
        schedule: Schedule,
        deliver: Deliver,
        stop: threading.Event,
    ) -> None:
        self.xids = XidListener(gpu, deliver)
        self._gpu = gpu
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

    def _sample_while_healthy(self) -> None:
        """Returns after a hang, a sleep or a blank reading, to start afresh."""
        schedule = self._schedule
        reader = GpuReader(self._gpu.index, handle_of(self._gpu), self._options)
        tick, due_s = schedule.first_tick()
        while self._poll_until(reader, due_s):
            tick = max(tick, schedule.last_tick(now()))  # skip what was missed: no burst
            listing, reading = reader.list_processes(), reader.finish(tick)
            if now() - due_s > schedule.grace_s:
                return
            if listing:
                self._deliver(listing)
            self._deliver(self._with_xids(reading))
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
                self._deliver(listing)
            if now() - wake_s > schedule.grace_s:
                return False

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

    def _report_loss(self, cause: str) -> None:
        tick, due_s = self._schedule.first_tick()
        if not self._stop.wait(due_s - now()):
            span_s = self._schedule.interval_s
            self._deliver(GpuReading(self._gpu.index, tick, span_s, failing={"GPU": cause}))

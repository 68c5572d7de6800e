"""One GPU's sampling thread."""

import dataclasses
import threading

from gpumond.model.samples import Gpu
from gpumond.sources.nvml.calls import GpuLostError, handle_of
from gpumond.sources.nvml.reader import GpuReader
from gpumond.sources.nvml.xids import XidListener
from gpumond.sources.schedule import POLL_S, SHORTEST_SPAN_S, Schedule, now
from gpumond.sources.source import Deliver, Options, Reading


class Sampler:
    def __init__(
        self,
        gpu: Gpu,
        options: Options,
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
                self._sample_while_punctual()
            except GpuLostError as error:
                self._report_loss(str(error))

    def _sample_while_punctual(self) -> None:
        """Returns after a hang or the machine's sleep, since what was gathered is then stale."""
        schedule = self._schedule
        reader = GpuReader(self._gpu.index, handle_of(self._gpu), self._options)
        tick = schedule.first_tick()
        while True:
            due_s = schedule.due(tick)
            wake_s = min(schedule.next_poll(now()), due_s)
            if self._stop.wait(wake_s - now()):
                if now() - reader.began_s > SHORTEST_SPAN_S and now() < due_s + schedule.grace_s:
                    self._send(reader.finish(tick))
                return
            if due_s - now() > min(POLL_S, schedule.interval_s) / 100:
                reader.poll()
                reading = None
            else:
                tick = max(tick, schedule.last_tick(now()))  # skip what was missed: no burst
                reading = reader.finish(tick)
                tick += 1
            if now() - wake_s > schedule.grace_s:
                return
            if reading:
                self._send(reading)

    def _send(self, reading: Reading) -> None:
        if self.xids.trouble:
            unsupported = {**reading.unsupported, "Xid events": self.xids.trouble}
            reading = dataclasses.replace(reading, unsupported=unsupported)
        elif reading.values:
            values = {**reading.values, "health/xid": 0}  # the daemon adds those delivered
            methods = {**reading.methods, "health/xid": "driver events"}
            reading = dataclasses.replace(reading, values=values, methods=methods)
        self._deliver(reading)

    def _report_loss(self, cause: str) -> None:
        tick = self._schedule.last_tick(now()) + 1
        if not self._stop.wait(self._schedule.due(tick) - now()):
            span_s = self._schedule.interval_s
            self._deliver(Reading(self._gpu.index, tick, span_s, failing={"GPU": cause}))

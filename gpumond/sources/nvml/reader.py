"""Runs one GPU's meters through an interval, and gives each tag by the best that works."""

import math
from collections.abc import Mapping

from gpumond.sources.nvml.calls import Handle, Isolation
from gpumond.sources.nvml.meters import Meter, meters
from gpumond.sources.nvml.processes import ProcessReader
from gpumond.sources.schedule import SLOW_S, Pace, now
from gpumond.sources.source import Options, Reading
from gpumond.sources.tally import BOUNDS, Plausibility, Tally, add_derived


def _slow_pace(interval_s: float) -> Pace | None:
    return Pace(SLOW_S) if interval_s < SLOW_S else None


class _RunningMeter:
    def __init__(
        self, meter: Meter, interval_s: float, isolation: Isolation, plausibility: Plausibility
    ) -> None:
        self.meter = meter
        self.methods: dict[str, str] = {}  # for the tags that it gave last
        self._pace = _slow_pace(interval_s) if meter.slow else None
        self._method = f"{meter.method}, every {SLOW_S:g} s" if self._pace else meter.method
        self._attempt = isolation.attempt
        self._tally = Tally(plausibility)
        self._has_start = not meter.cumulative
        self._next_poll_s = math.inf

    def begin(self) -> None:
        """Read once, to set the start of what accumulates or to learn a limit of the card."""
        self._read()
        self._tally.take()

    def poll(self, moment_s: float) -> None:
        if self._has_start and moment_s >= self._next_poll_s:
            self._read()

    def finish(self) -> Mapping[str, float]:
        if self._pace and not self._pace.is_due():
            return {}
        self._read()
        values = self._tally.take()
        if values.keys() != self.methods.keys():
            self.methods = dict.fromkeys(values, self._method)
        return values

    def rest(self) -> None:
        self.methods = {}
        self._lose_start()

    def _read(self) -> None:
        values = self._attempt(self.meter.name, lambda: list(self.meter.read()))
        self._next_poll_s = now() + 0.9 * self.meter.poll_s
        if values is None:
            if self.meter.cumulative:
                self._lose_start()
        elif self._has_start:
            self._tally.add(values)
        else:
            self._has_start = True

    def _lose_start(self) -> None:
        """Part of an interval must not pass for the whole."""
        self._has_start = False
        self._tally.take()


class GpuReader:
    """Making one begins an interval. Every method may hang, or raise GpuLostError."""

    def __init__(self, index: int, handle: Handle, options: Options) -> None:
        interval_s = options.interval_s
        self.began_s = now()
        self._index = index
        self._isolation = Isolation()
        self._plausibility = Plausibility()
        self._meters = [
            _RunningMeter(meter, interval_s, self._isolation, self._plausibility)
            for meter in meters(handle, options)
        ]
        self._polled = [running for running in self._meters if running.meter.poll_s < interval_s]
        self._processes = ProcessReader(handle, self._isolation, _slow_pace(interval_s))
        self._sampling_s = 0.0
        for running in self._meters:
            if running.meter.cumulative or running.meter.name in BOUNDS:
                running.begin()

    def poll(self) -> None:
        moment_s = now()
        for running in self._polled:
            running.poll(moment_s)
        self._processes.poll()
        self._sampling_s += now() - moment_s

    def finish(self, tick: int) -> Reading:
        """End the interval and begin the next."""
        moment_s = now()
        span_s, self.began_s = moment_s - self.began_s, moment_s
        values: dict[str, float] = {}
        methods: dict[str, str] = {}
        for running in self._meters:
            if running.meter.stand_in_for in methods:
                running.rest()
                continue
            for tag, value in running.finish().items():
                values.setdefault(tag, value)
            methods = running.methods | methods
        add_derived(values, methods, span_s, self._plausibility)
        processes = self._processes.finish()
        sampling_s, self._sampling_s = self._sampling_s + now() - moment_s, 0.0
        unsupported, failing = dict(self._isolation.unsupported), dict(self._isolation.failing)
        return Reading(
            self._index, tick, span_s, values, methods, processes, unsupported, failing, sampling_s
        )

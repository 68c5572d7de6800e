"""Running one GPU's meters. Each tag comes from the best meter that works."""

from collections.abc import Mapping, Sequence

from gpumond.model.metrics.catalogue import END, PEAK, only
from gpumond.model.samples import GpuKey
from gpumond.sources.aggregation import (
    BOUNDS,
    POWER_CAPPED,
    IntervalAggregator,
    RangeCheck,
    add_derived,
)
from gpumond.sources.nvml.calls import Handle, ReadGuard
from gpumond.sources.nvml.cumulative import OverrunError
from gpumond.sources.nvml.meters import Meter
from gpumond.sources.nvml.processes import ProcessReader
from gpumond.sources.schedule import SLOW_S, RateLimiter, now
from gpumond.sources.source import GpuReading, ProcessListing, SourceOptions

_MOST_MISSED = 0.1  # if a larger share of an interval's reads fail, its mean is left out


class _RunningMeter:
    def __init__(
        self, meter: Meter, interval_s: float, guard: ReadGuard, range_check: RangeCheck
    ) -> None:
        self.meter = meter
        self.methods: dict[str, str] = {}  # for the tags that it gave last
        self._limiter = RateLimiter(SLOW_S) if meter.slow and interval_s < SLOW_S else None
        self._method = f"{meter.method}, every {SLOW_S:g} s" if self._limiter else meter.method
        self._guard = guard
        self._aggregator = IntervalAggregator(range_check)
        self._has_start = True  # it has been running since the interval began
        self._reads = self._missed = 0
        self._next_poll_s = 0.0

    def begin(self) -> None:
        """Read once, to set a counter's baseline or to learn one of the GPU's limits."""
        self._end_interval()

    def poll(self, moment_s: float) -> None:
        if self._has_start and moment_s >= self._next_poll_s:
            self._read()

    def finish(self) -> Mapping[str, float]:
        if self._limiter and not self._limiter.is_due():
            return {}
        values = self._end_interval()
        if values.keys() != self.methods.keys():
            self.methods = dict.fromkeys(values, self._method)
        return values

    def suspend(self) -> None:
        """Stop reading while a better meter works, and forget this one's failures."""
        self.methods, self._has_start = {}, False
        self._guard.forget(self.meter.name)
        self._aggregator.take()

    def _end_interval(self) -> dict[str, float]:
        """No values if the last read failed, and no means if the reads missed too much."""
        answered = self._read()
        values = self._aggregator.take()
        whole = self._has_start and self._missed <= _MOST_MISSED * self._reads
        self._has_start = answered or not self.meter.cumulative
        self._reads = self._missed = 0
        if not answered:
            return {}
        return values if whole else only(values, END, PEAK)

    def _read(self) -> bool:
        answered = self._guard.attempt(self.meter.name, self._add_values) is not None
        self._next_poll_s = now() + 0.9 * self.meter.poll_s
        self._reads += 1
        self._missed += not answered
        return answered

    def _add_values(self) -> bool:
        try:
            self._aggregator.add(self.meter.read())
        except OverrunError:
            self._has_start = False
        return True


class GpuReader:
    """One GPU's meters. Creating it begins an interval. Calls may hang or raise GpuLostError."""

    def __init__(
        self, key: GpuKey, handle: Handle, meters: Sequence[Meter], options: SourceOptions
    ) -> None:
        self._key = key
        self._guard = ReadGuard()
        self._range_check = RangeCheck()
        self._meters = [
            _RunningMeter(meter, options.interval_s, self._guard, self._range_check)
            for meter in meters
        ]
        self._polled = [m for m in self._meters if m.meter.poll_s < options.interval_s]
        self._processes = ProcessReader(key, handle, self._guard)
        self._listing_limiter = RateLimiter(SLOW_S)
        self._sampling_s = 0.0
        self._first = True
        for running in self._meters:
            if running.meter.cumulative or running.meter.name in BOUNDS:
                running.begin()
        self.began_s = now()

    def poll(self) -> None:
        moment_s = now()
        for running in self._polled:
            running.poll(moment_s)
        self._sampling_s += now() - moment_s

    def list_processes(self) -> ProcessListing | None:
        """None if the listing fails, or if the last one is recent."""
        moment_s = now()
        listing = self._processes.read() if self._listing_limiter.is_due() else None
        self._sampling_s += now() - moment_s
        return listing

    def finish(self, tick: int) -> GpuReading:
        """End the interval and begin the next."""
        moment_s = now()
        span_s, self.began_s = moment_s - self.began_s, moment_s
        values: dict[str, float] = {}
        methods: dict[str, str] = {}
        power_capped = []
        for running in self._meters:
            if running.meter.fallback_for in methods:
                running.suspend()
                continue
            for tag, value in running.finish().items():
                values.setdefault(tag, value)
                if tag == POWER_CAPPED:
                    power_capped.append(value)
            methods = running.methods | methods
        if len(power_capped) == 2:
            counted, sampled = power_capped
            values[POWER_CAPPED] = _capped_at_work(counted, sampled, values.get("utilization"))
        add_derived(values, methods, span_s, self._range_check)
        sampling_s, self._sampling_s = self._sampling_s + now() - moment_s, 0.0
        first, self._first = self._first, False
        unsupported, failing = dict(self._guard.unsupported), dict(self._guard.failing)
        return GpuReading(
            self._key, tick, span_s, values, methods, unsupported, failing, first, sampling_s
        )


def _capped_at_work(counted: float, sampled: float, utilization: float | None) -> float:
    """On some cards the power cap's counter also runs while they idle. The reasons do not."""
    if not sampled:
        return 0.0
    if utilization is None:
        return counted
    return min(counted, max(sampled, utilization))

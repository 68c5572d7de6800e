"""Runs one GPU's meters through an interval, and gives each tag by the best that works."""

from collections.abc import Mapping

from gpumond.model.catalogue import END, PEAK, only
from gpumond.sources.nvml.calls import Handle, Isolation
from gpumond.sources.nvml.cumulative import OverrunError
from gpumond.sources.nvml.meters import Meter, meters
from gpumond.sources.nvml.processes import ProcessReader
from gpumond.sources.schedule import SLOW_S, Pace, now
from gpumond.sources.source import Listing, Options, Reading
from gpumond.sources.tally import BOUNDS, Plausibility, Tally, add_derived

_MOST_MISSED = 0.1  # of an interval's reads, for the rest still to give its mean


class _RunningMeter:
    def __init__(
        self, meter: Meter, interval_s: float, isolation: Isolation, plausibility: Plausibility
    ) -> None:
        self.meter = meter
        self.methods: dict[str, str] = {}  # for the tags that it gave last
        self._pace = Pace(SLOW_S) if meter.slow and interval_s < SLOW_S else None
        self._method = f"{meter.method}, every {SLOW_S:g} s" if self._pace else meter.method
        self._isolation = isolation
        self._tally = Tally(plausibility)
        self._has_start = True  # it has been running since the interval began
        self._reads = self._missed = 0
        self._next_poll_s = 0.0

    def begin(self) -> None:
        """Read once, to set the start of what accumulates or to learn a limit of the card."""
        self._end_interval()

    def poll(self, moment_s: float) -> None:
        if self._has_start and moment_s >= self._next_poll_s:
            self._read()

    def finish(self) -> Mapping[str, float]:
        if self._pace and not self._pace.is_due():
            return {}
        values = self._end_interval()
        if values.keys() != self.methods.keys():
            self.methods = dict.fromkeys(values, self._method)
        return values

    def rest(self) -> None:
        """While a better method works, whatever ails this one is no loss."""
        self.methods, self._has_start = {}, False
        self._isolation.forget(self.meter.name)
        self._tally.take()

    def _end_interval(self) -> dict[str, float]:
        """Part of an interval must not pass for the whole, nor an earlier value for the last."""
        answered = self._read()
        values = self._tally.take()
        whole = self._has_start and self._missed <= _MOST_MISSED * self._reads
        self._has_start = answered or not self.meter.cumulative
        self._reads = self._missed = 0
        if not answered:
            return {}
        return values if whole else only(values, END, PEAK)

    def _read(self) -> bool:
        answered = self._isolation.attempt(self.meter.name, self._add_values) is not None
        self._next_poll_s = now() + 0.9 * self.meter.poll_s
        self._reads += 1
        self._missed += not answered
        return answered

    def _add_values(self) -> bool:
        try:
            self._tally.add(self.meter.read())
        except OverrunError:
            self._has_start = False
        return True


class GpuReader:
    """Making one begins an interval. Every method may hang, or raise GpuLostError."""

    def __init__(self, index: int, handle: Handle, options: Options) -> None:
        self._index = index
        self._isolation = Isolation()
        self._plausibility = Plausibility()
        self._meters = [
            _RunningMeter(meter, options.interval_s, self._isolation, self._plausibility)
            for meter in meters(handle, options)
        ]
        self._polled = [m for m in self._meters if m.meter.poll_s < options.interval_s]
        self._processes = ProcessReader(index, handle, self._isolation)
        self._listing_pace = Pace(SLOW_S)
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

    def list_processes(self) -> Listing | None:
        """None, too, where the last listing is recent."""
        moment_s = now()
        listing = self._processes.read() if self._listing_pace.is_due() else None
        self._sampling_s += now() - moment_s
        return listing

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
        sampling_s, self._sampling_s = self._sampling_s + now() - moment_s, 0.0
        first, self._first = self._first, False
        unsupported, failing = dict(self._isolation.unsupported), dict(self._isolation.failing)
        return Reading(
            self._index, tick, span_s, values, methods, unsupported, failing, first, sampling_s
        )

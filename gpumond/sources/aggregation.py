"""Reducing the many values read within an interval to one for each tag."""

from collections.abc import Iterable, Iterator

from gpumond.model.metrics.catalogue import MEAN, METRICS, PEAK

Values = Iterable[tuple[str, float]]

_IDLE, _POWER_CAP, _HARDWARE_SLOWDOWN, _SOFTWARE_THERMAL = 0x01, 0x04, 0x08, 0x20
_HARDWARE_THERMAL, _POWER_BRAKE = 0x40, 0x80
_NO_WORK_BELOW_PERCENT = 0.5

POWER_CAPPED = "throttled/power_percent"

# A tag, the tags that it bounds, and by what factor. GPUs do overshoot their power limit
# (229 W under 210 W is real), but laptops' 590 W under 115 W is not.
BOUNDS = {
    "power/limit_watts": {"power/watts": 2.0},
    "memory/total_mib": {"memory_used": 1.0, "memory_used/peak": 1.0},
}


class RangeCheck:
    """A filter that drops one GPU's impossible values, and counts them."""

    def __init__(self) -> None:
        self._highest = {tag: metric.highest for tag, metric in METRICS.items()}
        self._dropped = 0

    def accepts(self, tag: str, value: float) -> bool:
        if not 0 <= value <= self._highest[tag]:  # NaN fails this too
            self._dropped += 1
            return False
        if tag in BOUNDS and value > 0:
            for bounded, factor in BOUNDS[tag].items():
                self._highest[bounded] = factor * value
        return True

    def take_dropped(self) -> int:
        dropped, self._dropped = self._dropped, 0
        return dropped


class IntervalAggregator:
    """The running mean, peak or last value of each tag, as the catalogue says."""

    def __init__(self, range_check: RangeCheck) -> None:
        self._accepts = range_check.accepts
        self._figures: dict[str, float] = {}
        self._counts: dict[str, int] = {}

    def __bool__(self) -> bool:
        return bool(self._figures)

    def add(self, values: Values) -> None:
        figures = self._figures
        for tag, value in values:
            if not self._accepts(tag, value):
                continue
            kind = METRICS[tag].kind
            if kind is MEAN:
                count = self._counts[tag] = self._counts.get(tag, 0) + 1
                mean = figures.get(tag, 0.0)
                figures[tag] = mean + (value - mean) / count
            elif kind is not PEAK or value > figures.get(tag, -1):
                figures[tag] = value

    def take(self) -> dict[str, float]:
        """The interval's figures. The next interval starts empty."""
        figures, self._figures, self._counts = self._figures, {}, {}
        return figures


def add_derived(
    values: dict[str, float], methods: dict[str, str], span_s: float, range_check: RangeCheck
) -> None:
    """Add the figures that follow from an interval's others."""
    if POWER_CAPPED in values and values.get("utilization", 100) < _NO_WORK_BELOW_PERCENT:
        values[POWER_CAPPED] = 0.0  # some cards name the power cap for their idle clocks
    if "power/watts" in values:
        values["energy/joules"] = values["power/watts"] * span_s
        methods["energy/joules"] = methods["power/watts"]
    if (dropped := range_check.take_dropped()) and values:
        values["health/dropped_readings"] = dropped


def memory_in_use(used_mib: float) -> Iterator[tuple[str, float]]:
    yield "memory_used", used_mib
    yield "memory_used/peak", used_mib


def throttling(reasons: int) -> Iterator[tuple[str, float]]:
    """100 or 0 for each cause in the driver's bit mask, so that the mean is a share of time."""
    thermal = reasons & (_SOFTWARE_THERMAL | _HARDWARE_THERMAL)
    yield POWER_CAPPED, 100.0 * (reasons & (_POWER_CAP | _IDLE) == _POWER_CAP)
    yield "throttled/thermal_percent", 100.0 * bool(thermal)
    yield "throttled/hardware_percent", 100.0 * bool(reasons & (_HARDWARE_SLOWDOWN | _POWER_BRAKE))

"""How far a run's mean could be from that of another run of the same program."""

import math
import statistics

from gpumond.model.region_stats import EDGE_RATIO, Measure
from gpumond.report.analyse.series import StepSeries

_FEWEST_BATCHES, _MOST_BATCHES = 3, 16
_MEDIANS_ERROR_IN_MADS = 1.86  # for one value of a normal distribution


def noise_of(series: StepSeries, step_times: Measure, name: str | None = None) -> float | None:
    """The half-width of a 95% interval for the time per step, or per `name`, as a share of it.

    Steps drift together, so it is the wider of what long batches and single steps give.
    """
    widths = []
    deviation, steps = step_times.deviation(), step_times.measured
    if deviation is not None and step_times.mean and steps > 1:
        widths.append(_student(steps - 1) * deviation / math.sqrt(steps) / step_times.mean)
    batches = series.batches(_MOST_BATCHES)
    amounts = [batch.count if name is None else batch.counts.get(name, 0) for batch in batches]
    total_ms, total, count = sum(batch.step.ms for batch in batches), sum(amounts), len(batches)
    if count >= _FEWEST_BATCHES and total and total_ms:
        pairs = zip(batches, amounts, strict=True)
        squares = sum((batch.step.ms - amount * total_ms / total) ** 2 for batch, amount in pairs)
        widths.append(_student(count - 1) * math.sqrt(squares * count / (count - 1)) / total_ms)
    return max(widths, default=None)


def median_noise_of(series: StepSeries, step_times: Measure) -> float | None:
    """The same for the median step, which a few long pauses leave alone."""
    low, median, high = map(step_times.percentile, (25, 50, 75))
    paces = [batch.step_ms for batch in series.batches(_MOST_BATCHES)]
    if not (low and median and high) or len(paces) < _FEWEST_BATCHES:
        return None
    usual = statistics.median(paces)
    of_batches = statistics.median(abs(pace / usual - 1) for pace in paces) / math.sqrt(len(paces))
    of_steps = (high - low) / 2 / median / math.sqrt(step_times.measured)
    error = _MEDIANS_ERROR_IN_MADS * max(of_batches, of_steps)
    return _student(len(paces) - 1) * error + (EDGE_RATIO - 1) / 2


def _student(freedom: int) -> float:
    """Student's t for 95%, to within 2%."""
    return 12.71 if freedom == 1 else 1.96 + 2.4 / freedom + 4.4 / freedom**2

"""How far a run's mean could be from that of another run of the same program."""

import math
import statistics
from collections.abc import Callable, Sequence

from gpumond.model.region_stats import EDGE_RATIO, Measure
from gpumond.report.load.sketches import Batch

_FEWEST_BATCHES = 3
_MEDIANS_ERROR_IN_MADS = 1.86  # for one value of a normal distribution


def noise_of(
    batches: Sequence[Batch], amount_in: Callable[[Batch], float], step_times: Measure
) -> float | None:
    """The half-width of a 95% interval for the time per amount, as a share of it.

    Steps drift together, so it is the wider of what stretches and single steps give.
    """
    widths = []
    deviation, steps = step_times.deviation(), step_times.measured
    if deviation is not None and step_times.mean and steps > 1:
        widths.append(_student(steps - 1) * deviation / math.sqrt(steps) / step_times.mean)
    total_ms, total, count = sum(b.ms for b in batches), sum(map(amount_in, batches)), len(batches)
    if count >= _FEWEST_BATCHES and total and total_ms:
        squares = sum((b.ms - amount_in(b) * total_ms / total) ** 2 for b in batches)
        widths.append(_student(count - 1) * math.sqrt(squares * count / (count - 1)) / total_ms)
    return max(widths, default=None)


def median_noise_of(batches: Sequence[Batch], step_times: Measure) -> float | None:
    """The same for the median step, which a few long pauses leave alone."""
    low, median, high = map(step_times.percentile, (25, 50, 75))
    paces = [batch.ms / batch.steps for batch in batches]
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

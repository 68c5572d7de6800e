"""How far a run's mean could be from that of another run of the same program."""

import math
from collections.abc import Callable, Sequence

from gpumond.model.region_stats import Measure
from gpumond.report.load.sketches import Batch

_FEWEST_BATCHES = 3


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


def _student(freedom: int) -> float:
    """Student's t for 95%, to within 2%."""
    return 12.71 if freedom == 1 else 1.96 + 2.4 / freedom + 4.4 / freedom**2

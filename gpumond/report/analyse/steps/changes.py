"""Where in a run the steps became slower, at once or little by little."""

import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from gpumond.report.analyse.steps.series import StepBatch, merged

SLOWER_BY = 1.2

_SLOWER_BY_IF_BRIEF = 1.3
_STANDARD_ERRORS = 4
_FEWEST_BATCHES, _ENOUGH_BATCHES = 2, 4
_FEWEST_STEPS = 8
_FEWEST_BEFORE_SHARE = 0.02  # a loop may run faster at first, as long as its queues fill
_STARTS_TRIED, _FITS_BETTER = 16, 0.7
_ENDS = 8  # a drift goes from the first eighth of the run to the last
_NOTICEABLE = 0.1  # of the whole change


@dataclass(frozen=True)
class Change:
    before: StepBatch
    after: StepBatch  # of a drift, its end
    before_ms: float
    after_ms: float
    from_step: int
    until_step: int | None  # None if it lasts
    is_drift: bool
    lost_ms: float  # in all, so far


def pace_ms(batch: StepBatch) -> float:
    """Without its slowest step, since a pause is no change of pace."""
    if batch.count < _FEWEST_STEPS // 2:
        return batch.step_ms
    return min(batch.step_ms, (batch.step.host_ms - batch.slowest_ms) / (batch.count - 1) * 1.05)


def slowdown_in(batches: Sequence[StepBatch], deviation_ms: float) -> Change | None:
    """`deviation_ms` is that of single steps, over the whole run."""
    batches = _of_like_size(batches)
    paces = list(map(pace_ms, batches))
    if len(paces) < 2 * _FEWEST_BATCHES or min(paces) <= 0:
        return None
    first, end = _slowest_stretch(paces)
    if not _stands_apart(batches, paces, first, end, deviation_ms):
        return None
    early, late = slice(0, first), slice(first, end)
    is_drift = end == len(paces) and _is_drift(paces, first)
    if is_drift:
        count = max(len(paces) // _ENDS, 1)
        early, late = slice(0, count), slice(end - count, end)
    before, after = merged(batches[early]), merged(batches[late])
    before_ms, after_ms = statistics.median(paces[early]), statistics.median(paces[late])
    more = max([1.0, *(_growth_of(name, before, after) for name in before.counts)])
    is_brief = min(first, end - first) < _ENOUGH_BATCHES
    if after_ms / before_ms / more < (_SLOWER_BY_IF_BRIEF if is_brief else SLOWER_BY):
        return None
    least_ms = before_ms + _NOTICEABLE * (after_ms - before_ms)
    while first > 1 and paces[first - 1] > least_ms:
        first -= 1
    slow = zip(batches[first:end], paces[first:end], strict=True)
    return Change(
        before=before,
        after=after,
        before_ms=before_ms,
        after_ms=after_ms,
        from_step=batches[first].first
        if is_drift
        else _first_slow(batches, first, before_ms, after_ms),
        until_step=None if end == len(paces) else batches[end - 1].last,
        is_drift=is_drift,
        lost_ms=sum(
            (max(pace, min(batch.step_ms, after_ms)) - before_ms) * batch.count
            for batch, pace in slow
        ),
    )


def _of_like_size(batches: Sequence[StepBatch]) -> list[StepBatch]:
    """A pause ends a batch early, and such a batch is joined to the next."""
    joined: list[StepBatch] = []
    least = statistics.median(batch.count for batch in batches) / 2 if batches else 0
    for batch in batches:
        if joined and joined[-1].count < least:
            joined[-1].merge(batch)
        else:
            joined.append(merged([batch]))
    return joined


def _slowest_stretch(paces: Sequence[float]) -> tuple[int, int]:
    """The one whose mean lies the most surely above the rest's. Something comes before it."""
    sums, count = [0.0, *itertools.accumulate(paces)], len(paces)

    def excess(stretch: tuple[int, int]) -> float:
        first, end = stretch
        length = end - first
        above = sums[end] - sums[first] - length * sums[-1] / count
        return float(above / (length * (count - length)) ** 0.5)

    starts = range(_FEWEST_BATCHES, count - _FEWEST_BATCHES + 1)
    stretches = ((a, b) for a in starts for b in range(a + _FEWEST_BATCHES, count + 1))
    first, end = max(stretches, key=excess)
    usual = statistics.median(paces[:first])
    middle = (usual + statistics.median(paces[first:end])) / 2
    lasts = end == count or statistics.median(paces[end:]) > middle
    return first, count if lasts else end


def _stands_apart(
    batches: Sequence[StepBatch], paces: Sequence[float], first: int, end: int, deviation_ms: float
) -> bool:
    """Nearly all of the stretch is slower than nearly all that came before it."""
    earlier, later = sorted(paces[:first]), sorted(paces[first:end])
    before, after = merged(batches[:first]), merged(batches[first:end])
    return (
        min(before.count, after.count) >= _FEWEST_STEPS
        and before.count >= _FEWEST_BEFORE_SHARE * after.count
        and later[len(later) // 4] > earlier[-1 - len(earlier) // 4]
        and not _may_be_chance(before, after, deviation_ms)
    )


def _may_be_chance(before: StepBatch, after: StepBatch, deviation_ms: float) -> bool:
    """A few pauses more or less move the mean of a short run."""
    grown_ms, count = after.step_ms - before.step_ms, before.count + after.count
    of_the_change = grown_ms**2 * before.count * after.count / count**2
    variance = max(deviation_ms**2 - of_the_change, 0.0) * (1 / before.count + 1 / after.count)
    return grown_ms < _STANDARD_ERRORS * math.sqrt(variance)


def _growth_of(name: str, before: StepBatch, after: StepBatch) -> float:
    """Of what a step counts, such as its tokens."""
    each_before = before.counts[name] / before.count
    return after.counts.get(name, 0) / after.count / each_before if each_before else 1.0


def _is_drift(paces: Sequence[float], first: int) -> bool:
    """Whether a line that rises from some batch on fits them better than a jump does."""

    def misfit(fitted: Sequence[float]) -> float:
        """But for the worst, since a jump falls within some batch."""
        return sum(sorted((a - b) ** 2 for a, b in zip(paces, fitted, strict=True))[:-1])

    def rising_from(start: int) -> list[float]:
        since = [max(number - start, 0) for number in range(len(paces))]
        slope, level = statistics.linear_regression(since, paces)
        return [level + slope * each for each in since]

    levels = statistics.median(paces[:first]), statistics.median(paces[first:])
    jump = [levels[number >= first] for number in range(len(paces))]
    starts = range(0, first, max(len(paces) // _STARTS_TRIED, 1))
    return min(misfit(rising_from(start)) for start in starts) < _FITS_BETTER * misfit(jump)


def _first_slow(batches: Sequence[StepBatch], first: int, before_ms: float, after_ms: float) -> int:
    """The batch in which the pace changed has a mean that tells how many of its steps were slow."""
    shares = [(batch.step_ms - before_ms) / (after_ms - before_ms) for batch in batches]
    slow = sum(min(max(shares[n], 0.0), 1.0) * batches[n].count for n in (first - 1, first))
    return batches[first].last + 1 - max(round(slow), 1)

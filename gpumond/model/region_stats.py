"""Where a timed region stands, and its statistics: of constant size, and mergeable."""

import math
import re
from bisect import bisect, bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Literal, NamedTuple

from gpumond.model.printing.text import printable
from gpumond.model.roles import Role

# Bucket k holds the times from edge k - 1 up to edge k. Its middle is within 1.5% of them all.
FIRST_EDGE_MS = 1e-4
EDGE_RATIO = 1.03
_EDGES_MS = [*(FIRST_EDGE_MS * EDGE_RATIO**k for k in range(1200)), math.inf]

STEP_LABEL = "step"
DATA_LABEL = "data"

Kind = Literal["region", "step", "data", "phase"]


class Site(NamedTuple):
    """A place in the tree of regions. A PATH has two if it occurs in steps and outside them."""

    path: str
    kind: Kind = "region"
    parent: str | None = None  # the PATH around it; None for an outermost region
    step: str | None = None  # the PATH of the step that it is, or lies in
    phase: str | None = None  # the PATH of the innermost phase that it is, or lies in
    role: Role = "other"

    @property
    def in_training_step(self) -> bool:
        return self.step is not None and self.phase is None


def path_part(label: str) -> str:
    """`label` as one part of a PATH: printable, and with no slash."""
    return re.sub("%(?=2F|25)", "%25", printable(label)).replace("/", "%2F")


@dataclass(slots=True)
class Measure:
    """One figure over many occurrences. A sampled occurrence weighs as many as it stands for."""

    measured: int = 0
    weight: int = 0
    total: float = 0.0  # the sum of value x weight
    maximum: float = -math.inf
    buckets: dict[int, int] = field(default_factory=dict)  # bucket to weight; times only

    @property
    def mean(self) -> float | None:
        return self.total / self.weight if self.weight else None

    @property
    def is_sampled(self) -> bool:
        return self.weight > self.measured

    def add(self, value: float, weight: int = 1) -> None:
        """Take in one value, and leave the histogram alone."""
        self.measured += 1
        self.weight += weight
        self.total += value * weight
        self.maximum = max(self.maximum, value)

    def add_times(self, times_ms: Iterable[float], weight: int = 1) -> None:
        """Take in many times at once, with a Python step for each bucket rather than each time."""
        ordered, buckets, taken = sorted(times_ms), self.buckets, 0
        while taken < len(ordered):
            bucket = bisect(_EDGES_MS, ordered[taken], hi=len(_EDGES_MS) - 1)
            until = bisect_left(ordered, _EDGES_MS[bucket], taken + 1)
            buckets[bucket] = buckets.get(bucket, 0) + (until - taken) * weight
            taken = until
        if ordered:
            self.measured += taken
            self.weight += taken * weight
            self.total += sum(ordered) * weight
            self.maximum = max(self.maximum, ordered[-1])

    def merge(self, other: "Measure") -> None:
        self.measured += other.measured
        self.weight += other.weight
        self.total += other.total
        if other.maximum > self.maximum:
            self.maximum = other.maximum
        if not other.buckets:
            return
        if buckets := self.buckets:
            for bucket, weight in other.buckets.items():
                buckets[bucket] = buckets.get(bucket, 0) + weight
        else:
            buckets.update(other.buckets)

    def percentiles(self, *percents: float) -> list[float | None]:
        """The least times that so many percent of the occurrences do not exceed, to within 1.5%."""
        buckets = sorted(self.buckets)
        up_to = list(accumulate(map(self.buckets.__getitem__, buckets), initial=0))
        places = (bisect_left(up_to, up_to[-1] * percent / 100, 1) - 1 for percent in percents)
        return [self.middle(buckets[n]) if n < len(buckets) else None for n in places]

    def percentile(self, percent: float) -> float | None:
        return self.percentiles(percent)[0]

    def beyond(self, limit_ms: float) -> tuple[int, float]:
        """How many of the occurrences took longer than this, and their time in all."""
        longer = {b: weight for b, weight in self.buckets.items() if self.middle(b) > limit_ms}
        return sum(longer.values()), sum(self.middle(b) * weight for b, weight in longer.items())

    def deviation(self) -> float | None:
        """The standard deviation of the times."""
        if (weight := sum(self.buckets.values())) < 2:
            return None
        mean = self.beyond(-1.0)[1] / weight
        squares = sum((self.middle(b) - mean) ** 2 * each for b, each in self.buckets.items())
        return math.sqrt(squares / (weight - 1))

    def middle(self, bucket: int) -> float:
        return min(FIRST_EDGE_MS * EDGE_RATIO ** (bucket - 0.5) if bucket else 0.0, self.maximum)


def mean_of_longest(measures: Sequence[Measure]) -> float:
    """The expected longest of one time from each, if they are independent and alike."""
    pooled = Measure()
    for measure in measures:
        pooled.merge(measure)
    mean_ms, below, weight = 0.0, 0, sum(pooled.buckets.values())
    for bucket, each in sorted(pooled.buckets.items()):
        chance = ((below + each) / weight) ** len(measures) - (below / weight) ** len(measures)
        mean_ms, below = mean_ms + chance * pooled.middle(bucket), below + each
    return mean_ms


TIMES = ("host_ms", "gpu_ms", "lag_ms")
MEMORY = ("cuda_delta_mib", "cuda_peak_mib", "rss_delta_mib")
SUMS = ("calls", "raised", "overlapped", "host_inner_ms", "gpu_inner_ms")


@dataclass(slots=True)
class RegionStats:
    """All that is known of a region over some stretch of a run."""

    calls: int = 0
    raised: int = 0
    overlapped: int = 0
    host_inner_ms: float = 0.0  # the part of host_ms.total that the regions inside took
    gpu_inner_ms: float = 0.0
    host_ms: Measure = field(default_factory=Measure)
    gpu_ms: Measure = field(default_factory=Measure)
    lag_ms: Measure = field(default_factory=Measure)
    cuda_delta_mib: Measure = field(default_factory=Measure)
    cuda_peak_mib: Measure = field(default_factory=Measure)
    rss_delta_mib: Measure = field(default_factory=Measure)

    @property
    def scale(self) -> float:
        """Turns a total of the timed calls into one of all calls. It is 1 if all were timed."""
        return self.calls / self.host_ms.weight if self.host_ms.weight else 1.0

    @property
    def gpu_scale(self) -> float:
        """The same for GPU times. A budget keeps the host time of every step, but not that."""
        if self.gpu_ms.is_sampled and not self.host_ms.is_sampled:
            return self.calls / self.gpu_ms.weight
        return self.scale

    def merge(self, other: "RegionStats") -> None:
        """Spelt out, since a report does this for each region of each point."""
        self.calls += other.calls
        self.raised += other.raised
        self.overlapped += other.overlapped
        self.host_inner_ms += other.host_inner_ms
        self.gpu_inner_ms += other.gpu_inner_ms
        self.host_ms.merge(other.host_ms)
        self.gpu_ms.merge(other.gpu_ms)
        self.lag_ms.merge(other.lag_ms)
        self.cuda_delta_mib.merge(other.cuda_delta_mib)
        self.cuda_peak_mib.merge(other.cuda_peak_mib)
        self.rss_delta_mib.merge(other.rss_delta_mib)

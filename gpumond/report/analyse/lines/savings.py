"""What mending each spot would save. A step's idle time is given out once, and none is left over.

A line's own idle time is its own. But a line that waits for the GPU, or uses up the host's lead,
also leaves the GPU idle further on, where the host then launches kernels one by one or waits for
data. That idle time is the line's too, as far as the lead that it lost would have hidden it.
"""

from dataclasses import dataclass

from gpumond.model.probes import Setup
from gpumond.report.analyse.lines.causes import COPIES, IN_MODEL, waits_at_least
from gpumond.report.analyse.lines.idle import LineAccount, Spot

_FEWEST_SAMPLES = 4
_STANDS_OUT = 0.5  # of the idle time of all launching, for a line of the model's own


@dataclass(frozen=True)
class Saving:
    spot: Spot
    ms: float
    later_ms: float = 0.0  # of that, elsewhere in the step
    data_ms: float = 0.0  # of that, in the wait for data


class Savings:
    def __init__(
        self, lines: LineAccount, setup: Setup | None, busy_share: float | None, data_ms: float
    ) -> None:
        self.least_ms = max(lines.least_ms, lines.unseen_forward_ms)
        self._lines = lines
        large = [spot for spot in lines.host if self._stands_out(spot)]
        optimizer = self._unfused_optimizer(setup)
        named = [*lines.blocked, *large, *filter(None, [optimizer])]
        elsewhere_ms = sum(spot.idle_ms for spot in [*named, lines.data, lines.waiting])
        self.spread_ms = max(lines.whole.idle_ms - elsewhere_ms - lines.unseen_forward_ms, 0.0)
        if busy_share is not None and lines.on_gpu:
            self._hold_to((1 - busy_share) * lines.step_ms)
        self._data_ms = data_ms
        self.blocked = [self._take(spot) for spot in sorted(lines.blocked, key=_surest_first)]
        self.host = [self._take(spot) for spot in large]
        self.optimizer = self._take(optimizer) if optimizer else None

    def _hold_to(self, idle_ms: float) -> None:
        """The daemon knows the whole better than the samples do.

        A sample holds the host up for a moment, in which a queue of short kernels runs empty. And
        a queue that holds only a copy is not empty, though no kernel runs.
        """
        missed_ms = idle_ms - self._lines.whole.idle_ms
        copies_ms = sum(spot.hidden_ms for spot in self._lines.blocked if spot.blocking in COPIES)
        self.spread_ms = max(self.spread_ms + min(missed_ms, copies_ms), 0.0)

    def _stands_out(self, spot: Spot) -> bool:
        """The lines of a model that is written by hand are launching too, above all by a sync."""
        if spot.idle_ms < self.least_ms or spot.samples < _FEWEST_SAMPLES:
            return False
        is_in_model = spot.usual.activity in IN_MODEL and not spot.usual.library
        if not is_in_model:
            return True
        syncing = {_function_of(each) for each in self._lines.blocked}
        is_large = spot.idle_ms >= _STANDS_OUT * self._lines.launching.idle_ms
        return is_large and _function_of(spot) not in syncing

    def _unfused_optimizer(self, setup: Setup | None) -> Spot | None:
        optimizer = setup and setup.optimizer
        if not optimizer or not self._lines.on_gpu or optimizer.update == "fused":
            return None
        stacks = self._lines.launching.stacks
        steps = [s for s in stacks if s.activity == "optimizer" and "clip_grad" not in s.library]
        spot = self._lines.spot(s for s in steps if "zero_grad" not in s.innermost)
        is_large = spot.samples >= _FEWEST_SAMPLES and spot.ms >= self.least_ms
        return spot if is_large and (optimizer.can_fuse or optimizer.update == "loop") else None

    def _take(self, spot: Spot) -> Saving:
        if not self._lines.on_gpu:
            return Saving(spot, spot.idle_ms)
        data_ms = min(spot.hidden_ms, self._data_ms) if spot.blocking else 0.0
        spread_ms = min(spot.hidden_ms - data_ms, self.spread_ms)
        self._data_ms -= data_ms
        self.spread_ms -= spread_ms
        return Saving(spot, spot.idle_ms + data_ms + spread_ms, data_ms + spread_ms, data_ms)


def _function_of(spot: Spot) -> object:
    location = spot.location
    return location and (location.file, location.function)


def _surest_first(spot: Spot) -> tuple[bool, float]:
    return waits_at_least(spot.usual) > 0, -spot.ms

"""Which steps are timed under a budget. The others are only counted."""

import math

from gpumond.client.record.recorder import Recorder

# What a region costs in a training loop: to count it, and on top of that to time it.
# A measured cost would differ from rank to rank.
_TIMED_ON_GPU_S = 20e-6
_TIMED_ON_HOST_S = 8e-6
_COUNTED_S = 8e-6
_COLD_AFTER_STEPS = 8  # in which the code has not run
_DEARER_WHEN_COLD = 8

_LEAST_SHARE_FOR_TIMING = 0.25  # of a budget that counting alone would use up
_MAX_BLOCK = 1024
_LEAST_BLOCKS = 8  # so far, so that no step stands for much of a short run


def timed_step(first: int, size: int) -> int:
    """The step that is timed in a block: a power of two of steps, aligned to that power.

    It depends on nothing else, and is also the one that is timed in its half of the block. So ranks
    time the same steps, and one with smaller blocks times those and more. The halves are chosen by
    a hash, since a fixed place would lock onto whatever the program does every so many steps.
    """
    while size > 1:
        size //= 2
        first += size * _hash_bit(first + size)
    return first


def _hash_bit(number: int) -> int:
    """Two rounds of multiplying by an odd constant, with the high bits folded into the low."""
    for _ in range(2):
        number = (number ^ number >> 29) * 0x9E3779B97F4A7C15 % 2**64
    return number >> 63


class Budget:
    """Times one step of each block, which then stands for the whole block."""

    def __init__(self, share: float, recorder: Recorder, *, is_skipping: bool = False) -> None:
        """`is_skipping` if the steps that are counted run none of the code that times one."""
        self._is_skipping = is_skipping
        self._share = share
        self._recorder = recorder
        self._block = range(0)
        self._timed = -1
        self._steps = self._steps_before = self._regions_in_step = 0
        self._block_began = recorder.clock()
        self._regions_before = recorder.regions_timed

    def weight(self, step: int) -> int:
        """How many steps this one stands for, or 0 if it is only counted."""
        if step not in self._block:
            self._begin_block(step)
        self._steps += 1
        return len(self._block) if step == self._timed else 0

    @property
    def is_sampling(self) -> bool:
        return len(self._block) > 1

    def counted_from(self, step: int) -> int:
        """How many steps of its block are only counted, from this one to the next that is not."""
        if step not in self._block:
            return 0
        return (self._timed if step <= self._timed else self._block.stop) - step

    def _begin_block(self, step: int) -> None:
        size = self._wanted_size()
        while step == self._block.stop and step % size:  # so that each step is in one block
            size //= 2
        first = step - step % size
        self._block, self._timed = range(first, first + size), timed_step(first, size)

    def _wanted_size(self) -> int:
        """Going by the regions and the time of the last block."""
        recorder, now = self._recorder, self._recorder.clock()
        if recorder.regions_timed > self._regions_before:  # unless the numbers jumped over it
            self._regions_in_step = recorder.regions_timed - self._regions_before
        regions = self._regions_in_step * (self._steps - self._steps_before)
        self._regions_before, self._steps_before = recorder.regions_timed, self._steps
        allowed_s, self._block_began = (now - self._block_began) * self._share, now
        for_timing_s = max(allowed_s - regions * _COUNTED_S, allowed_s * _LEAST_SHARE_FOR_TIMING)
        timing_s = regions * (_TIMED_ON_GPU_S if recorder.streams.devices else _TIMED_ON_HOST_S)
        wanted = 1 << max(math.ceil(timing_s / max(for_timing_s, 1e-12)) - 1, 0).bit_length()
        if self._is_skipping and wanted >= _COLD_AFTER_STEPS:
            wanted *= _DEARER_WHEN_COLD
        largest = 1 << max(self._steps // _LEAST_BLOCKS, 1).bit_length() - 1
        return min(wanted, largest, _MAX_BLOCK)

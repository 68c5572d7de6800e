"""Giving a late stack sample to the call that made it late.

When a long call lets go of the GIL, another thread may get it before ours, as the one that pins a
DataLoader's batches does half the time. The loop then runs on, and is seen in its next torch call.
"""

from collections import deque
from collections.abc import Callable

from gpumond.client.cuda.torch_calls import is_torch_function
from gpumond.model.probes import Stack

BLOCKING_CALLS = ("acquire", "poll", "select", "sleep")

_BRIEF_CALLS = ("to", "cuda", "autocast")
_CONVERSIONS = ("tolist", "tensor", "as_tensor")  # between tensors and Python's objects
_LATE_S = 0.001
_REMEMBERED = 16
_LEAST_SEEN = 3  # of those, for a call to be known to keep the GIL


class LateSamples:
    def __init__(self, preempted_s: Callable[[], float]) -> None:
        """`preempted_s` tells how long this thread has waited for a core so far."""
        self._preempted_s = preempted_s
        self._preempted_before_s = 0.0
        self._seen: deque[Stack] = deque(maxlen=_REMEMBERED)

    def placed(self, stack: Stack, late_s: float) -> Stack:
        if not self._waited_for_the_gil(late_s):
            return stack
        self._seen.append(stack._replace(is_queue_empty=None))
        holders = [each for each in self._seen if not _lets_go(each)]
        holder = max(holders, key=holders.count, default=stack)
        if _lets_go(stack) and holders.count(holder) >= _LEAST_SEEN:
            return holder._replace(is_queue_empty=stack.is_queue_empty)
        return stack

    def _waited_for_the_gil(self, late_s: float) -> bool:
        """On a crowded machine, a sample is late wherever the loop is."""
        if late_s < _LATE_S:
            return False
        before_s, self._preempted_before_s = self._preempted_before_s, self._preempted_s()
        return self._preempted_before_s - before_s < late_s / 2


def _lets_go(stack: Stack) -> bool:
    """Whether it cannot have kept the GIL for long."""
    if stack.call in (*_BRIEF_CALLS, *BLOCKING_CALLS) or stack.innermost.startswith("torch.amp."):
        return True
    if stack.activity == "other":
        return False
    if stack.innermost:
        return stack.innermost.startswith("torch.")
    is_operator = not stack.call or is_torch_function(stack.call)  # in a model written by hand
    return (
        stack.activity in ("forward", "backward") and is_operator and stack.call not in _CONVERSIONS
    )

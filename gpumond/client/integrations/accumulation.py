"""Whether a program that optimizes by hand is accumulating gradients over several batches."""

from collections.abc import Iterable
from typing import Any

from gpumond.client.cuda.torch_calls import version_of

_MAX_BATCHES = 256  # without an update: then the program's updates are of a kind that we cannot see


class HandAccumulation:
    """It is if a batch leaves new gradients on its optimizers' weights, and those unchanged."""

    def __init__(self) -> None:
        self._groups: list[Any] = []
        self._version = 0
        self._batches = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return HandAccumulation, ()

    def begin_batch(self, optimizers: Iterable[Any]) -> None:
        self._groups = [group["params"] for each in optimizers for group in each.param_groups]
        self._version = self._read_version()

    def goes_on(self, has_unused_gradients: bool) -> bool:
        """At a batch's end."""
        is_accumulating = (
            has_unused_gradients
            and self._version == self._read_version()
            and any(weight.grad is not None for group in self._groups for weight in group)
        )
        self._groups = []
        self._batches = self._batches + 1 if is_accumulating else 0
        return 0 < self._batches <= _MAX_BATCHES

    def _read_version(self) -> int:
        """One weight stands for its group."""
        return sum(version_of(group[-1]) for group in self._groups if group)

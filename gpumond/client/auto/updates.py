"""Which optimizer's update completes a step, where there are several."""

import sys
from collections.abc import Iterator
from typing import Any


def has_optimizer() -> bool:
    """Whether the program has made one. torch marks a class's `step` at its first instance."""
    classes = _subclasses(sys.modules["torch"].optim.Optimizer)
    return any(getattr(each.step, "hooked", False) for each in classes)


def _subclasses(base: type) -> Iterator[Any]:
    for each in base.__subclasses__():
        yield each
        yield from _subclasses(each)


class Updates:
    """The last of the first round does, until another turns out to update more often."""

    def __init__(self) -> None:
        self.in_step: set[int] = set()  # optimizers, by id
        self.unused: set[int] = set()  # made, and yet to update
        self._last: int | None = None

    def add(self, optimizer: int) -> bool:
        """Whether this completes the step."""
        self.unused.discard(optimizer)
        if optimizer in self.in_step or (self._last is None and not self.unused):
            self._last = optimizer
        self.in_step.add(optimizer)
        return optimizer == self._last

    def expect(self, optimizer: int) -> None:
        self.unused.add(optimizer)

    def forget(self, optimizer: int) -> None:
        self.unused.discard(optimizer)
        if optimizer == self._last:
            self._last = None

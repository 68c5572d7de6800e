"""The program's optimizers, and which one's update completes a step."""

import sys
import weakref
from collections.abc import Iterator
from typing import Any

from gpumond.client.cuda.torch_calls import version_of


class Updates:
    """The last of the first round completes it, until another turns out to update more often."""

    def __init__(self) -> None:
        self.has_optimizer = _has_optimizer()
        self.in_step: set[int] = set()  # optimizers, by id
        self.unused: set[int] = set()  # made, and yet to update
        self.unheard: dict[int, weakref.ref[Any]] = {}  # made, and their hooks have never run
        self._versions: dict[int, int] = {}  # of their weights, after the last backward pass
        self._last: int | None = None

    def expect(self, optimizer: Any) -> None:
        self.has_optimizer, self._last = True, None
        self.unused.add(id(optimizer))
        self.unheard[id(optimizer)] = weakref.ref(optimizer)
        weakref.finalize(optimizer, self.forget, id(optimizer))

    def forget(self, optimizer: int) -> None:
        """It is gone, or it works for another."""
        self.unused.discard(optimizer)
        self.unheard.pop(optimizer, None)
        if optimizer == self._last:
            self._last = None

    def add(self, optimizer: int) -> bool:
        """Whether this update completes the step."""
        self.unused.discard(optimizer)
        if optimizer in self.in_step or (self._last is None and not self.unused):
            self._last = optimizer
        self.in_step.add(optimizer)
        return optimizer == self._last

    def note_weights(self) -> None:
        self._versions = self._read_versions()

    def add_unheard(self) -> bool:
        """`add()` for updates that show only in the weights, as after a compile in torch 2.1."""
        before = self._versions
        now = self._read_versions() if before and self.in_step <= self.unheard.keys() else {}
        changed = [each for each in now if now[each] != before.get(each, now[each])]
        if changed:
            self._versions = {}
        return sum(map(self.add, changed)) > 0

    def _read_versions(self) -> dict[int, int]:
        groups = {
            key: getattr(ref(), "param_groups", ()) for key, ref in self.unheard.copy().items()
        }
        return {
            key: sum(version_of(g["params"][-1]) for g in own if g["params"])
            for key, own in groups.items()
        }


def _has_optimizer() -> bool:
    """Whether the program has made one already. torch marks `step` at a class's first instance."""
    optim = sys.modules.get("torch.optim")
    classes = _subclasses(optim.Optimizer) if optim is not None else ()
    return any(getattr(each.step, "hooked", False) for each in classes)


def _subclasses(base: type) -> Iterator[Any]:
    for each in base.__subclasses__():
        yield each
        yield from _subclasses(each)

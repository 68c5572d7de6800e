"""Making one update of the calls within which an optimizer steps."""

from gpumond.client.auto.finder import StepFinder
from gpumond.client.auto.marker import Marker
from gpumond.client.auto.skipping import Skipper


class UpdateWatch:
    """A scaler calls its optimizer, that may call its base class, and L-BFGS calls the model."""

    def __init__(self, finder: StepFinder, marker: Marker, skipper: Skipper) -> None:
        self.was_compiled = False  # the compiler has just met an update, which no hook will tell of
        self.after_backward: int | None = None  # a compiled function that goes on to update
        self._finder = finder
        self._marker = marker
        self._skipper = skipper
        self._can_skip = True  # not with a closure, nor where an update runs no hook
        self._depth = 0  # after an error it is too high, but the section then tells
        self._outermost = 0

    def begin(self, optimizer: int) -> None:
        if self._depth and self._marker.section == "optimizer":
            self._depth += 1
            if optimizer != self._outermost:
                self._finder.updates.forget(optimizer)
        else:
            self._depth, self._outermost = 1, optimizer
            self._finder.update_begins(optimizer)

    def end(self) -> None:
        if self._depth:
            self._depth -= 1
            if not self._depth:
                self._finder.update_ends(self._outermost)
                if self._can_skip:
                    self._skipper.after_update(self._outermost)

    def end_compiled(self) -> None:
        """We do not know which optimizer that was, so the function stands for one."""
        self.after_backward, updates = None, self._finder.updates
        self._can_skip = False
        if updates.unused:
            updates.forget(next(iter(updates.unused)))
        self.end()

    def backward_ends(self) -> None:
        self._finder.backward_ends()
        if self._depth:
            self._can_skip = False
            self._marker.begin_section("optimizer")
        elif self.after_backward is not None:
            self.begin(self.after_backward)

"""Passing over the steps that the budget only counts, at little more than a reading of the clock.

Each is taken to have the sections of the last two that were timed. An event that such a step should
not have ends the skipping. In a loop this fast, a step ends with its update.
"""

from gpumond.client.auto.finder import StepFinder
from gpumond.client.auto.lifting import LiftedHooks
from gpumond.client.auto.marker import Marker

_WORTH_LIFTING = 16  # steps; changing a class empties Python's caches of it


class Skipper:
    def __init__(self, finder: StepFinder, marker: Marker, hooks: LiftedHooks) -> None:
        self.left = 0  # steps to skip; while there are any, the hooks let the usual events pass
        self.depth = 0  # of the calls within which an optimizer updates
        self.samples = 0  # fetched for the open step
        self.counts_calls = False  # a step has one batch, which only the model's call shows
        self.called_with = 0  # so many samples
        self.dataset: int | None = None
        self.full_batches = 0  # that the loader is known to have yet to give
        self._finder = finder
        self._marker = marker
        self._hooks = hooks
        self._clock = marker.session.recorder.clock
        self._ends: list[tuple[float, int]] = []  # of the steps so far, each with its samples
        self._sections: list[str] = []
        self._repeats = (
            False  # the last two steps that were timed had the same sections and samples
        )
        self._usual_samples = 0
        self._optimizers: set[int] = set()
        self._last: int | None = None  # the one that completes a step
        marker.session.watchdog.progress.skipped_steps = lambda: len(self._ends)

    def after_update(self, optimizer: int) -> None:
        """Of a step that was followed event by event."""
        finder, marker = self._finder, self._marker
        budget = marker.session.stepper.budget
        if not (finder.step.is_complete and marker.step and budget and budget.is_sampling):
            return
        if marker.step.weight:
            self._repeats = (marker.sections, marker.samples) == (
                self._sections,
                self._usual_samples,
            )
            self._sections, self.dataset = marker.sections, finder.dataset
            self._usual_samples = marker.samples
            has_one_pass = marker.sections.count("backward") == 1
            self.counts_calls = finder.dataset is None and marker.samples > 0 and has_one_pass
            self._optimizers, self._last = set(finder.updates.in_step), optimizer
        finder.next_step()
        self._go_on()

    def passes_update(self, optimizer: int) -> bool:
        if not self.left or not (self.depth or optimizer in self._optimizers):
            return False
        self.depth += 1
        return True

    def ends_update(self, optimizer: int) -> bool:
        """Whether that was the last step to skip."""
        self.depth -= 1
        if self.depth or optimizer != self._last:
            return False
        self._ends.append((self._clock(), self.samples or self.called_with or self._usual_samples))
        self.samples = self.called_with = 0
        self.left -= 1
        return not self.left

    def catch_up(self) -> None:
        self._mark_steps()
        self._go_on()

    def stop(self) -> None:
        self._mark_steps()
        self._hooks.put_back()

    def _mark_steps(self) -> None:
        marker, ends, self._ends = self._marker, self._ends, []
        marker.add_counted_steps(ends, self._sections)
        self.full_batches -= len(ends) * self._sections.count("data")
        if self.samples:
            marker.count_section("data")
            marker.samples += self.samples
        self.left = self.depth = self.samples = 0

    def _go_on(self) -> None:
        budget, step = self._marker.session.stepper.budget, self._marker.step
        if budget and step and self._repeats and not self._finder.has_uneven_steps:
            # The step before a timed one is followed, and bears the cost of marking the others.
            self.left = max(budget.counted_from(step.step or 0) - 1, 0)
        has_batches = self.full_batches >= self.left * self._sections.count("data") > 0
        if not self.left or (self._hooks.is_lifted("data") and not has_batches):
            self._hooks.put_back()
        if self.left >= _WORTH_LIFTING:
            self._hooks.lift("backward", *["data"] * has_batches)

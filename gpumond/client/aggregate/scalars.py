"""Holding totals back until they make scalars that are true and that hide no earlier ones."""

from collections import Counter, defaultdict

from gpumond.client.aggregate.totals import Totals, merged, regrouped
from gpumond.client.cuda.streams import Device
from gpumond.model.metrics.client_tags import region_scalars, throughput_scalars

Scalars = dict[Device | None, dict[str, float]]
"""By the device whose run takes them; None without CUDA."""


class PendingScalars:
    """A total per step needs whole steps, and a phase has a single step to be drawn at."""

    def __init__(self) -> None:
        self.totals = Totals()
        self._drawn_at: dict[str, int] = {}  # by PATH

    def would_hide(self, step: int) -> bool:
        """Whether a region of the training step has been drawn at `step` or later."""
        sites = (site for _, site in self.totals.regions if site.in_training_step)
        return any(self._drawn_at.get(site.path, -1) >= step for site in sites)

    def forget_drawn(self) -> None:
        self._drawn_at.clear()

    def preview(self, later: Totals, first_device: Device | None) -> Scalars:
        return _scalars(merged(self.totals, later), first_device)

    def draw(self, step: int, first_device: Device | None, *, wait_for_phases: bool) -> Scalars:
        """Take out all that can be drawn at `step`."""
        held, due = self.totals, Totals()
        ended = {site.path for _, site in held.regions if site.kind == "phase"}

        def is_due(phase: str | None) -> bool:
            return not phase or not wait_for_phases or phase in ended

        for key in list(held.regions):
            site = key[1]
            if is_due(site.phase) and self._drawn_at.get(site.step or site.path, -1) < step:
                due.regions[key] = held.regions.pop(key)
        for phase in list(filter(is_due, held.throughput)):
            due.throughput[phase] = held.throughput.pop(phase)
        self._drawn_at |= {site.path: step for (_, site), s in due.regions.items() if s.calls}
        return _scalars(due, first_device)


def flattened(scalars: Scalars) -> dict[str, float]:
    """Where GPUs share a tag, the first GPU's value stands."""
    return {tag: value for run in reversed(scalars.values()) for tag, value in run.items()}


def _scalars(totals: Totals, first_device: Device | None) -> Scalars:
    regions = regrouped(totals.regions.items(), lambda device, s: (device or first_device, s))
    steps: Counter[str | None] = Counter()
    for (_, site), stats in regions.items():
        if site.kind == "step":
            steps[site.path] += stats.calls
    scalars: Scalars = defaultdict(dict)
    scalars[first_device].update(throughput_scalars(totals.throughput))
    # A PATH has one tag. Where it occurred in steps and outside them, the steps come last.
    for device, site in sorted(regions, key=lambda key: key[1].step is not None):
        scalars[device].update(region_scalars(site, regions[device, site], steps[site.step]))
    return scalars

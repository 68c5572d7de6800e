"""Holding statistics back until they make scalars that are true and hide no earlier ones."""

from collections import Counter, defaultdict
from collections.abc import Mapping

from gpumond.client.gpus import Gpu
from gpumond.model.client_tags import region_scalars, throughput_scalars
from gpumond.model.points import Throughput
from gpumond.model.region_stats import RegionStats, Site

Regions = dict[tuple[Gpu | None, Site], RegionStats]
Scalars = dict[Gpu | None, dict[str, float]]
"""By GPU. None stands for the run that takes what belongs to no GPU."""


def _no_regions() -> Regions:
    return defaultdict(RegionStats)


class Chart:
    """A total per step needs whole steps, and a phase has a single step to be drawn at."""

    def __init__(self) -> None:
        self.throughput: dict[str, Throughput] = defaultdict(Throughput)
        self._ready = _no_regions()
        self._in_open_steps: dict[str | None, Regions] = defaultdict(_no_regions)
        self._drawn_at: dict[str, int] = {}

    def add(self, gpu: Gpu | None, site: Site, stats: RegionStats, *, whole: bool) -> None:
        regions = self._ready if whole else self._in_open_steps[site.step]
        regions[gpu, site].merge(stats)

    def complete(self, step_path: str | None) -> None:
        for key, stats in self._in_open_steps.pop(step_path, {}).items():
            self._ready[key].merge(stats)

    def would_hide(self, step: int) -> bool:
        """Whether a region of the training step has been drawn at `step` or later."""
        sites = (site for _, site in self._ready if site.in_training_step)
        return any(self._drawn_at.get(site.path, -1) >= step for site in sites)

    def forget_drawn(self) -> None:
        self._drawn_at.clear()

    def preview(self, home: Gpu | None) -> Scalars:
        return self._scalars(self._ready, self.throughput, home)

    def draw(self, step: int, home: Gpu | None, *, wait_for_phases: bool) -> Scalars:
        """Take out all that can be drawn at `step`."""
        ended = {site.path for _, site in self._ready if site.kind == "phase"}

        def is_due(phase: str | None) -> bool:
            return not phase or not wait_for_phases or phase in ended

        regions = {
            (gpu, site): self._ready.pop((gpu, site))
            for gpu, site in list(self._ready)
            if is_due(site.phase) and self._drawn_at.get(site.step or site.path, -1) < step
        }
        throughput = {p: self.throughput.pop(p) for p in list(self.throughput) if is_due(p)}
        self._drawn_at.update((site.path, step) for _, site in regions)
        return self._scalars(regions, throughput, home)

    @staticmethod
    def _scalars(
        regions: Regions, throughput: Mapping[str, Throughput], home: Gpu | None
    ) -> Scalars:
        steps: Counter[str | None] = Counter()
        by_run = _no_regions()
        for (gpu, site), stats in regions.items():
            by_run[gpu or home, site].merge(stats)
            steps[site.path] += stats.calls if site.kind == "step" else 0
        scalars: Scalars = defaultdict(dict)
        scalars[home].update(throughput_scalars(throughput))
        # A PATH has one tag. Where it occurred in steps and outside them, the steps come last.
        for gpu, site in sorted(by_run, key=lambda key: key[1].step is not None):
            scalars[gpu].update(region_scalars(site.path, by_run[gpu, site], steps[site.step]))
        return scalars

"""Gathering a process's points into windows of whole steps."""

from collections.abc import Callable
from dataclasses import dataclass, field

from gpumond.logs.entries import Header
from gpumond.model.points import Point, Steps
from gpumond.model.region_stats import RegionStats, Site

RSS = ""
"""In place of a GPU's name: the host memory that is the process's own."""

LONG_PAUSE_MS = 50.0

Regions = dict[Site, RegionStats]


def gpu_name(header: Header) -> str:
    """Empty for a run that is of no GPU."""
    return "" if header.gpu_index is None else f"GPU {header.gpu_index}"


def merge_into(regions: Regions, site: Site, stats: RegionStats) -> None:
    if site in regions:
        regions[site].merge(stats)
    else:
        regions[site] = stats


@dataclass
class Window:
    """The points from one in which steps ended up to the next such."""

    regions: Regions = field(default_factory=dict)
    counts: dict[str, float] = field(default_factory=dict)
    levels: dict[str, tuple[int | None, float]] = field(default_factory=dict)  # step, and MiB
    long_gc_ms: float = 0.0
    longest_gc_ms: float = 0.0
    steps: Steps | None = None
    step_ms: float = 0.0  # the mean: on the GPU where there is one, since the host runs ahead
    host_ms: float = 0.0  # in all

    def add(self, point: Point, gpu: str | None) -> None:
        for site, stats in point.regions.items():
            if site.in_training_step:
                merge_into(self.regions, site, stats)
                if site.kind == "step" and point.steps and stats.calls:
                    self._end(point.steps, stats)
        if training := point.throughput.get(""):
            for name, amount in training.counts.items():
                self.counts[name] = self.counts.get(name, 0) + amount
        if point.at_step_end:
            self._note_levels(point, gpu)
        is_in_phase = any(site.phase for site in point.regions)
        if point.pauses and point.pauses.max_ms >= LONG_PAUSE_MS and not is_in_phase:
            self.long_gc_ms += point.pauses.total_ms
            self.longest_gc_ms = max(self.longest_gc_ms, point.pauses.max_ms)

    def _end(self, steps: Steps, stats: RegionStats) -> None:
        self.steps = steps
        host_ms = stats.host_ms.mean or (steps.ended - steps.began) * 1e3 / steps.count
        self.host_ms = host_ms * steps.count
        self.step_ms = stats.gpu_ms.mean or host_ms

    def _note_levels(self, point: Point, gpu: str | None) -> None:
        if point.allocator and gpu:
            self.levels[gpu] = point.read_after_step, point.allocator.allocated_mib
        if point.rss_mib:  # a data set that is mapped into memory grows the RSS, and is no leak
            self.levels[RSS] = point.read_after_step, point.rss_mib - (point.shared_mib or 0)


class Windows:
    """Takes points in order, and hands each window on once it is whole."""

    def __init__(self, on_window: Callable[[Window], None]) -> None:
        self.began: float | None = None  # the first step
        self.last_step: int | None = None
        self._on_window = on_window
        self._open = Window()
        self._gpus: set[str | None] = set()  # that have reported on its steps

    def add(self, point: Point, gpu: str | None) -> None:
        """A window stays open for the points that other GPUs have of the same steps."""
        steps = self._open.steps
        if steps and not (point.steps and point.steps.last == steps.last and gpu not in self._gpus):
            self._end_window()
        self._open.add(point, gpu)
        if steps := self._open.steps:
            self._gpus.add(gpu)
            self.began, self.last_step = self.began or steps.began, steps.last

    def close(self) -> Regions:
        """Gives the regions that came after the last step."""
        if self._open.steps:
            self._end_window()
        return self._open.regions

    def _end_window(self) -> None:
        window, self._open, self._gpus = self._open, Window(), set()
        self._on_window(window)

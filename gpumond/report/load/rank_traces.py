"""A rank's lines for the charts."""

from collections.abc import Iterable, Iterator

from gpumond.logs.entries import Entry
from gpumond.model.points import Point
from gpumond.model.region_stats import RegionStats
from gpumond.report.load.reading import Item, Reader
from gpumond.report.load.sketches import Trace
from gpumond.report.load.windows import Window, Windows, gpu_name

_REGIONS_TRACED = 8


class RankTraces:
    def __init__(self) -> None:
        self.step_ms, self.slowest_step_ms = Trace(), Trace()
        self.allocated_mib, self.rss_mib = Trace(), Trace()
        self.in_step_ms: dict[str, Trace] = {}  # per step, of the regions directly in it
        self.per_call_ms: dict[str, Trace] = {}  # of the outermost regions, until there are steps
        self._windows = Windows(self._add_window)

    def watching(self, reader: Reader, items: Iterable[Item[Entry]]) -> Iterator[Item[Entry]]:
        """Draws each point as it passes, since a sum of them would hide a spike."""
        for wall_time, file, entry in items:
            for value in reader.job_values(file, [entry]):
                if isinstance(value, Point):
                    self._add(value, gpu_name(file.header))
            yield wall_time, file, entry
        self._windows.close()

    def _add(self, point: Point, gpu: str) -> None:
        self._windows.add(point, gpu)
        if point.allocator:
            self.allocated_mib.add(point.ended, point.allocator.allocated_mib)
        if point.rss_mib:
            self.rss_mib.add(point.ended, point.rss_mib)
        if self._windows.began is None:
            outermost = {site.path: each for site, each in point.regions.items() if not site.parent}
            _extend(self.per_call_ms, point.ended, {p: _mean_ms(s) for p, s in outermost.items()})

    def _add_window(self, window: Window) -> None:
        steps = window.steps
        assert steps
        self.step_ms.add(steps.ended, window.step_ms)
        self.slowest_step_ms.add(steps.ended, steps.slowest_ms)
        times = dict.fromkeys(self.in_step_ms, 0.0)  # one that did not run took no time
        for site, stats in window.regions.items():
            if site.parent == site.step:
                times[site.path] = _mean_ms(stats) * stats.calls / steps.count
        _extend(self.in_step_ms, steps.ended, times)


def _mean_ms(stats: RegionStats) -> float:
    return (stats.gpu_ms if stats.gpu_ms.weight else stats.host_ms).mean or 0.0


def _extend(traces: dict[str, Trace], wall_time: float, times: dict[str, float]) -> None:
    for path, ms in times.items():
        if path in traces or len(traces) < _REGIONS_TRACED:
            traces.setdefault(path, Trace()).add(wall_time, ms)

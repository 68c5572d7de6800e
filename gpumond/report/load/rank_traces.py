"""A rank's lines for the charts."""

from gpumond.model.points import Point
from gpumond.model.region_stats import RegionStats
from gpumond.report.load.sketches import Trace
from gpumond.report.load.steps import Window

_REGIONS_TRACED = 8


class RankTraces:
    def __init__(self) -> None:
        self.step_ms, self.slowest_step_ms = Trace(), Trace()
        self.allocated_mib, self.rss_mib = Trace(), Trace()
        self.in_step_ms: dict[str, Trace] = {}  # per step, of the regions directly in it
        self.per_call_ms: dict[str, Trace] = {}  # of the outermost regions, until there are steps

    def add(self, point: Point, *, has_steps: bool) -> None:
        if point.allocator:
            self.allocated_mib.add(point.ended, point.allocator.allocated_mib)
        if point.rss_mib:
            self.rss_mib.add(point.ended, point.rss_mib)
        if not has_steps:
            outermost = {site.path: each for site, each in point.regions.items() if not site.parent}
            _extend(self.per_call_ms, point.ended, {p: _mean_ms(s) for p, s in outermost.items()})

    def add_window(self, window: Window) -> None:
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

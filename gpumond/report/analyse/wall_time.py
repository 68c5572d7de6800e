"""Splitting a rank's wall time into start-up, training, phases, other regions and the rest."""

from collections.abc import Mapping
from dataclasses import dataclass

from gpumond.model.region_stats import RegionStats, Site
from gpumond.model.region_summary import summarize
from gpumond.report.analyse.ranks import Rank
from gpumond.report.analyse.steps.log import Regions, StepLog
from gpumond.report.analyse.steps.series import merged

_OVERLAP_FROM = 1.02
_START_KNOWN_TO_S = 0.01


@dataclass(frozen=True)
class WallTime:
    """Where a rank's time went. All but `warm_up_s` and `captured_s` add up to `total_s`."""

    total_s: float
    startup_s: float
    training_s: float
    warm_up_s: float  # the part of the training that its statistics leave out
    phases_s: Mapping[str, float]
    other_regions_s: float
    untimed_s: float
    captured_s: float  # another part of the training that they leave out


def wall_time(rank: Rank) -> WallTime:
    """Phases before the first step count as phases, and other regions there as start-up."""
    log, total_s = rank.steps, rank.period.length_s
    phases_s = seconds_by_phase(log.outside)
    warm_up_s, training_s = merged(log.warm_up).step.host_ms / 1e3, _training_s(log)
    training_s += rank.captured_s
    other_s = _own_s(log.outside)
    startup_s = (log.began or rank.first_region_began or rank.period.until) - rank.period.since
    if log.began:
        # Some of those that ended before the first step did may have lain within it.
        room_s = max(log.began - (rank.first_region_began or log.began), 0.0)
        before_s = sum(seconds_by_phase(log.before_steps).values())
        startup_s -= room_s if before_s > room_s + _START_KNOWN_TO_S else before_s
        other_s -= _own_s(log.before_steps)
    startup_s = min(max(startup_s, 0.0), total_s) if rank.from_the_start else 0.0
    # Threads can take more time than there is. Each part gets what those before it have left.
    training_s = min(training_s, total_s - startup_s)
    left_s = total_s - startup_s - training_s
    if (all_phases_s := sum(phases_s.values())) > left_s:
        phases_s = {path: s * left_s / all_phases_s for path, s in phases_s.items()}
    left_s = max(left_s - all_phases_s, 0.0)
    other_s, warm_up_s = min(max(other_s, 0.0), left_s), min(warm_up_s, training_s)
    untimed_s, captured_s = left_s - other_s, min(rank.captured_s, training_s)
    return WallTime(
        total_s, startup_s, training_s, warm_up_s, phases_s, other_s, untimed_s, captured_s
    )


def threads_overlap(rank: Rank) -> bool:
    """Whether regions add up to more than the time that they lie in, as threads' and tasks' can."""
    log = rank.steps
    all_s = _training_s(log) + sum(seconds_by_phase(log.outside).values()) + _own_s(log.outside)
    regions = [*log.regions.values(), *log.outside.values()]
    times = [(stats.host_inner_ms, stats.host_ms.total) for stats in regions]
    times.append((all_s, rank.period.length_s))
    return any(inside > _OVERLAP_FROM * whole for inside, whole in times)


def _training_s(log: StepLog) -> float:
    loops_s = [region_s(stats) for site, stats in log.regions.items() if site.kind == "step"]
    of_points_s = log.steady.step.host_ms / 1e3  # these know of steps that were not timed
    return merged(log.warm_up).step.host_ms / 1e3 + max(of_points_s, sum(loops_s))


def region_s(stats: RegionStats) -> float:
    """The longer of its totals on the GPU and on the host."""
    times = summarize(Site(""), stats)
    return max((each.total for each in (times.gpu_ms, times.host_ms) if each), default=0.0) / 1e3


def seconds_by_phase(regions: Regions) -> dict[str, float]:
    """Of the outermost phases."""
    phases = {site.path: stats for site, stats in regions.items() if site.kind == "phase"}
    return {
        path: stats.host_ms.total / 1e3
        for path, stats in phases.items()
        if not any(path.startswith(f"{outer}/") for outer in phases)
    }


def _own_s(regions: Regions) -> float:
    """The time in regions that lie in no phase, without that of any steps and phases in them."""
    plain = (stats for site, stats in regions.items() if site.phase is None)
    return sum(max(stats.host_ms.total - stats.host_inner_ms, 0.0) for stats in plain) / 1e3

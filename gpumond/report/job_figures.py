"""A job's figures: where its wall time went, its steps, its throughput and its regions."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator

from gpumond.model.client_tags import rates
from gpumond.model.region_stats import RegionStats, Site
from gpumond.model.region_summary import summarize
from gpumond.report.figures import (
    JobFigures,
    RankFigures,
    Rate,
    RegionFigures,
    StepFigures,
    WallTime,
)
from gpumond.report.load.case import Case
from gpumond.report.load.ranks import Rank
from gpumond.report.load.step_profile import Part
from gpumond.report.load.windows import Regions
from gpumond.report.noise import median_noise_of, noise_of

FAILED, RUNNING, CUT_OFF, FINISHED = "failed", "running", "cut off", "finished"

SILENT_AFTER_S = 30.0


def job_figures(case: Case, lead: Rank, *, is_over: bool) -> JobFigures:
    assert case.job
    wall = _wall_time(lead)
    is_over = is_over or case.command_error is not None
    ranks = [_rank_figures(case, rank, _state_of(rank, is_over)) for rank in case.ranks]
    states = {FAILED} if case.command_error else {rank.state for rank in ranks}
    errors = (rank.ending.error for rank in case.ranks if rank.ending)
    joules = [gpu.whole.integral("power/watts") for gpu in case.gpus]
    return JobFigures(
        name=case.job.name,
        began=min(rank.period.since for rank in case.ranks),
        ended=max(rank.period.until for rank in case.ranks),
        state=next(state for state in (FAILED, RUNNING, CUT_OFF, FINISHED) if state in states),
        error=next(filter(None, errors), case.command_error),
        lead_rank=lead.number,
        wall=wall,
        steps=_steps(lead),
        throughput=dict(_throughput(case, lead)),
        energy_joules=sum(filter(None, joules)) if any(joules) else None,
        regions=[*_step_regions(lead), *_other_regions(lead.outside, wall.total_s)],
        worker_regions=list(_other_regions(case.worker_regions, None)),
        ranks=ranks,
    )


def _state_of(rank: Rank, is_over: bool) -> str:
    """At the end of the period that was asked for."""
    if rank.ending:
        return FAILED if rank.ending.error else FINISHED
    ended = rank.process.period.until
    goes_on = rank.period.until < ended or (not is_over and time.time() - ended < SILENT_AFTER_S)
    return RUNNING if goes_on else CUT_OFF


def _wall_time(rank: Rank) -> WallTime:
    """Phases before the first step count as phases, and other regions there as start-up."""
    log, total_s = rank.steps, rank.period.length_s
    phases_s = _phases_s(rank.outside)
    loops = (stats for site, stats in log.regions.items() if site.kind == "step")
    training_s = log.warm_up.ms / 1e3 + max(log.steady.ms / 1e3, sum(map(_total_s, loops)))
    other_s = _own_s(rank.outside)
    startup_s = (log.began or rank.first_region_began or rank.period.until) - rank.period.since
    if log.began:
        startup_s -= sum(_phases_s(rank.before_steps).values())
        other_s -= _own_s(rank.before_steps)
    startup_s = max(startup_s, 0.0) if rank.from_the_start else 0.0
    training_s = min(training_s, total_s - startup_s)
    left_s = max(total_s - startup_s - training_s - sum(phases_s.values()), 0.0)
    other_s = min(max(other_s, 0.0), left_s)  # threads' regions can add up to more than there is
    warm_up_s = log.warm_up.ms / 1e3
    return WallTime(total_s, startup_s, training_s, warm_up_s, phases_s, other_s, left_s - other_s)


def _total_s(stats: RegionStats) -> float:
    """The host leaves a region before the GPU does, and the GPU enters it after the host."""
    times = summarize(Site(""), stats)
    return max((each.total for each in (times.gpu_ms, times.host_ms) if each), default=0.0) / 1e3


def _phases_s(regions: Regions) -> dict[str, float]:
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


def _steps(rank: Rank) -> StepFigures | None:
    if (profile := rank.profile) is None:
        return None
    times = profile.step.times
    p50, p95, p99 = map(times.percentile, (50, 95, 99))
    batches, counts = rank.steps.batches.batches, (profile.steps, rank.steps.warm_up.steps)
    noises = noise_of(batches, lambda batch: batch.steps, times), median_noise_of(batches, times)
    return StepFigures(*counts, profile.step_ms, p50, p95, p99, times.maximum, *noises)


def _throughput(case: Case, lead: Rank) -> Iterator[tuple[str, Rate]]:
    """Ranks keep in step, so each one's amount per step counts at the lead's pace."""
    totals: dict[str, float] = defaultdict(float)
    per_second: dict[str, float] = defaultdict(float)
    for rank in case.ranks:
        own = dict(rates(rank.throughput))
        if rank.profile and lead.profile:
            per_step = {
                name: n / rank.steps.steady.steps for name, n in rank.steps.steady.counts.items()
            }
            own |= {name: n / _pace_ms(rank, lead) * 1e3 for name, n in per_step.items()}
        for name, rate in own.items():
            per_second[name] += rate
        for phase, counted in rank.throughput.items():
            for name, amount in counted.counts.items():
                totals[f"{phase}/{name}" if phase else name] += amount
    watts = _training_watts(case)
    for name, rate in per_second.items():
        noise = joules = None
        if lead.profile and name in lead.steps.steady.counts and rate:
            noise, joules = _rate_noise(lead, lead.profile.step, name), watts and watts / rate
        yield name, Rate(totals[name], rate, noise, joules)


def _pace_ms(rank: Rank, lead: Rank) -> float:
    """A rank that has taken as many steps as the lead has only waited for the lead's phases."""
    assert rank.profile
    assert lead.profile
    in_step = rank.steps.last_step == lead.steps.last_step and _phases_s(lead.outside)
    return lead.profile.step_ms if in_step else rank.profile.step_ms


def _rate_noise(rank: Rank, step: Part, name: str) -> float | None:
    return noise_of(rank.steps.batches.batches, lambda batch: batch.counts.get(name, 0), step.times)


def _training_watts(case: Case) -> float | None:
    """Of all the job's GPUs, or None if any is missing."""
    watts = [gpu.training.mean("power/watts") for gpu in case.gpus]
    is_whole = all(len(case.gpus_of(rank)) >= max(len(rank.gpus), 1) for rank in case.ranks)
    return sum(filter(None, watts)) if is_whole and all(watts) else None


def _step_regions(rank: Rank) -> Iterator[RegionFigures]:
    if (profile := rank.profile) is None:
        return
    depths: Counter[str | None] = Counter()
    for part in profile.parts:
        depth = depths[part.path] = 0 if part is profile.step else depths[part.site.parent] + 1
        yield _region(part.site, part.stats, depth, part.ms, part.ms / (profile.step.ms or 1.0))


def _other_regions(regions: Regions, wall_s: float | None) -> Iterator[RegionFigures]:
    paths = {site.path for site in regions}
    children: dict[str | None, list[Site]] = defaultdict(list)
    for site in regions:
        children[site.parent if site.parent in paths else None].append(site)

    def below(parent: str | None, depth: int) -> Iterator[RegionFigures]:
        for site in children.pop(parent, ()):
            share = _total_s(regions[site]) / wall_s if wall_s else None
            yield _region(site, regions[site], depth, None, share)
            yield from below(site.path, depth + 1)

    return below(None, 0)


def _region(
    site: Site, stats: RegionStats, depth: int, ms_per_step: float | None, share: float | None
) -> RegionFigures:
    return RegionFigures(
        **vars(summarize(site, stats)),
        depth=depth,
        in_steps=ms_per_step is not None,
        ms_per_step=ms_per_step,
        share=share,
    )


def _rank_figures(case: Case, rank: Rank, state: str) -> RankFigures:
    profile = rank.profile
    return RankFigures(
        rank=rank.number,
        host=rank.process.host,
        pid=rank.process.pid,
        gpus=[gpu.name for gpu in case.gpus_of(rank)] or list(rank.gpus),
        state=state,
        steps=rank.steps.warm_up.steps + rank.steps.steady.steps,
        step_ms=profile.step_ms if profile else None,
        regions_ms={part.path: part.ms for part in profile.step.children} if profile else {},
        cuda_peak_mib=max((memory.peak_mib for memory in rank.cuda.values()), default=None),
        rss_mib=rank.rss_mib,
    )

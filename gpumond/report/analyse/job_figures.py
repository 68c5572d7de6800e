"""A job's figures. Their fields are keys of the JSON, which docs/report.md defines."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from gpumond.model.metrics.client_tags import rates
from gpumond.model.points import StepSource
from gpumond.model.probes import Compile, Setup
from gpumond.model.region_stats import Site
from gpumond.model.region_summary import RegionSummary, summarize
from gpumond.report.analyse.account import Account
from gpumond.report.analyse.cpu_use import CpuUse, cpu_use
from gpumond.report.analyse.crashes import in_order_of_failing
from gpumond.report.analyse.lines.figures import LineFigures, line_figures
from gpumond.report.analyse.ranks import Rank
from gpumond.report.analyse.steps.log import Regions
from gpumond.report.analyse.wall_time import WallTime, region_s, seconds_by_phase, wall_time

FAILED, RUNNING, CUT_OFF, FINISHED = "failed", "running", "cut off", "finished"
SILENT_AFTER_S = 30.0

_ALIKE = 1.02


@dataclass(frozen=True)
class StepFigures:
    count: int
    warm_up_count: int
    mean_ms: float
    p50_ms: float | None
    p95_ms: float | None
    p99_ms: float | None
    max_ms: float
    noise: float | None  # the half-width of a 95% interval for the mean, as a share of it
    p50_noise: float | None  # the same for the median
    first: int  # the numbers of the first and the last step, with the warm-up
    last: int


@dataclass(frozen=True)
class RateFigures:
    """The throughput of something that the program counted, over all ranks."""

    total: float
    per_second: float
    noise: float | None = None
    joules_each: float | None = None


@dataclass(frozen=True)
class RegionFigures(RegionSummary):
    depth: int
    in_steps: bool = False
    ms_per_step: float | None = None
    share: float | None = None  # of a step or, outside steps, of the wall time


@dataclass(frozen=True)
class RankFigures:
    rank: int
    host: str
    pid: int | None
    gpus: Sequence[str]
    state: str
    steps: int
    step_ms: float | None
    regions_ms: Mapping[str, float]  # per step, of those that lie directly in it
    cuda_peak_mib: float | None
    rss_mib: float | None


@dataclass(frozen=True)
class JobFigures:
    name: str
    began: float
    ended: float
    state: str
    error: str | None
    lead_rank: int
    wall: WallTime
    steps: StepFigures | None
    steps_found_by: StepSource | None  # None where the program times itself
    throughput: Mapping[str, RateFigures]
    energy_joules: float | None
    regions: Sequence[RegionFigures]
    worker_regions: Sequence[RegionFigures]
    ranks: Sequence[RankFigures]
    lines: Sequence[LineFigures]
    setup: Setup | None
    compiles: Sequence[Compile]
    cpu: CpuUse | None
    working_share: float | None  # of a step: in which the GPU works or, without one, the model
    is_partial: bool  # --since or --until left some of it out
    program: str
    torch: str | None
    commit: str | None
    cards: Mapping[str, int]  # how many GPUs of each model


def job_figures(account: Account, *, is_over: bool) -> JobFigures | None:
    if account.job is None or (lead := account.lead) is None:
        return None
    wall = wall_time(lead)
    is_over = is_over or account.command_error is not None
    ranks = [_rank_figures(account, rank, _state_of(rank, is_over)) for rank in account.ranks]
    states = {FAILED} if account.command_error else {rank.state for rank in ranks}
    errors = (rank.ending.error for rank in in_order_of_failing(account.ranks) if rank.ending)
    joules = [gpu.whole.integral("power/watts") for gpu in account.gpus]
    launches = [file.launch for file in lead.process.files if file.launch]
    return JobFigures(
        name=account.job.name,
        began=min(rank.period.since for rank in account.ranks),
        ended=max(rank.period.until for rank in account.ranks),
        state=next(state for state in (FAILED, RUNNING, CUT_OFF, FINISHED) if state in states),
        error=next(filter(None, errors), account.command_error),
        lead_rank=lead.number,
        wall=wall,
        steps_found_by=lead.source,
        steps=_steps(lead),
        throughput=dict(_throughput(account, lead)),
        energy_joules=sum(filter(None, joules)) if any(joules) else None,
        regions=[*_step_regions(lead), *_other_regions(lead.steps.outside, wall.total_s)],
        worker_regions=list(_other_regions(account.worker_regions, None)),
        ranks=ranks,
        lines=line_figures(lead.lines) if lead.lines else [],
        setup=lead.probes.setup,
        compiles=list(lead.probes.compiles),
        cpu=cpu_use(lead, account.ranks),
        working_share=account.working_share(lead),
        is_partial=lead.is_cut or not lead.from_the_start,
        program=lead.process.launch.program,
        torch=next(filter(None, (launch.torch for launch in launches)), None),
        commit=lead.process.launch.commit,
        cards=_cards(account),
    )


def _cards(account: Account) -> dict[str, int]:
    """As the daemon names them, and those that it did not watch as their ranks do."""
    headers = [gpu.header for gpu in account.gpus]
    headers += [
        h for rank in account.ranks if not account.gpus_of(rank) for h in rank.gpus.values()
    ]
    names = {(h.host, h.gpu_uuid or h.gpu_index): h.gpu_name for h in headers}
    return dict(Counter(filter(None, names.values())))


def _state_of(rank: Rank, is_over: bool) -> str:
    """At the end of the period that was asked for."""
    if rank.ending:
        return FAILED if rank.ending.error else FINISHED
    is_over = is_over or bool(rank.exit and rank.exit.status)
    goes_on = rank.is_cut or (not is_over and abs(time.time() - rank.clock.last) < SILENT_AFTER_S)
    return RUNNING if goes_on else CUT_OFF


def _steps(rank: Rank) -> StepFigures | None:
    if (profile := rank.profile) is None:
        return None
    times = profile.step.times
    p50, p95, p99 = times.percentiles(50, 95, 99)
    counts = profile.steps, sum(batch.count for batch in rank.steps.warm_up)
    noises = rank.steps.series.noise(times), rank.steps.series.median_noise(times)
    numbers = [*rank.steps.warm_up, rank.steps.steady][0].first, rank.steps.steady.last
    return StepFigures(*counts, profile.step_ms, p50, p95, p99, times.maximum, *noises, *numbers)


def _throughput(account: Account, lead: Rank) -> Iterator[tuple[str, RateFigures]]:
    """Ranks keep in step, so each one's amount per step counts at the lead's pace."""
    totals: dict[str, float] = defaultdict(float)
    per_second: dict[str, float] = defaultdict(float)
    lead_has_phases = bool(seconds_by_phase(lead.steps.outside))
    for rank in account.ranks:
        own = dict(rates(rank.throughput))
        if rank.profile and lead.profile:
            step_ms, steady = rank.profile.step_ms, rank.steps.steady
            if rank.steps.last_step == lead.steps.last_step and lead_has_phases:
                step_ms = lead.profile.step_ms  # its own steps hold its wait for the lead's phases
            if rank.steps.has_several_loops:  # all of them count, and the step is that of one
                step_ms *= steady.step.host_ms / steady.count / (rank.profile.step.host_ms or 1.0)
            if steady.counted_ms > _ALIKE * steady.step.host_ms:  # some counts lay between steps
                step_ms *= steady.counted_ms / steady.step.host_ms
            own |= {
                name: rank.steps.amount_per_step(name) / step_ms * 1e3 for name in steady.counts
            }
        for name, rate in own.items():
            per_second[name] += rate
        for phase, counted in rank.throughput.items():
            for name, amount in counted.counts.items():
                totals[f"{phase}/{name}" if phase else name] += amount
    watts = _training_watts(account)
    for name, rate in per_second.items():
        noise = joules = None
        if lead.profile and name in lead.steps.steady.counts and rate:
            noise = lead.steps.series.noise(lead.profile.step.times, name)
            joules = watts and watts / rate
        yield name, RateFigures(totals[name], rate, noise, joules)


def _training_watts(account: Account) -> float | None:
    """Of all the job's GPUs, or None if any is missing."""
    watts = [gpu.training.mean("power/watts") for gpu in account.gpus]
    is_whole = all(len(account.gpus_of(rank)) >= max(len(rank.gpus), 1) for rank in account.ranks)
    return sum(filter(None, watts)) if is_whole and all(watts) else None


def _step_regions(rank: Rank) -> Iterator[RegionFigures]:
    if (profile := rank.profile) is None:
        return
    depths = {profile.step.site.parent: -1}
    for part in profile.parts:
        depth = depths[part.path] = depths[part.site.parent] + 1
        summary = vars(summarize(part.site, part.stats))
        share = min(part.ms / (profile.step.ms or 1.0), 1.0)
        yield RegionFigures(**summary, depth=depth, in_steps=True, ms_per_step=part.ms, share=share)


def _other_regions(regions: Regions, wall_s: float | None) -> Iterator[RegionFigures]:
    paths = {site.path for site in regions}
    children: dict[str | None, list[Site]] = defaultdict(list)
    for site in regions:
        children[site.parent if site.parent in paths else None].append(site)

    def below(parent: str | None, depth: int) -> Iterator[RegionFigures]:
        for site in children.pop(parent, ()):
            share = min(region_s(regions[site]) / wall_s, 1.0) if wall_s else None
            yield RegionFigures(**vars(summarize(site, regions[site])), depth=depth, share=share)
            yield from below(site.path, depth + 1)

    return below(None, 0)


def _rank_figures(account: Account, rank: Rank, state: str) -> RankFigures:
    profile = rank.profile
    return RankFigures(
        rank=rank.number,
        host=rank.process.host,
        pid=rank.process.pid,
        gpus=[gpu.name for gpu in account.gpus_of(rank)] or list(rank.gpus),
        state=state,
        steps=sum(batch.count for batch in [*rank.steps.warm_up, rank.steps.steady])
        + rank.captured_steps,
        step_ms=profile.step_ms if profile else None,
        regions_ms={part.path: part.ms for part in profile.step.children} if profile else {},
        cuda_peak_mib=max((memory.peak_mib for memory in rank.cuda.values()), default=None),
        rss_mib=rank.rss_mib,
    )

"""Where a job's time went: the run, its mean step, and the GPU's time in that step."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

from gpumond.model.printing import units
from gpumond.report.analyse.job_figures import JobFigures, RankFigures
from gpumond.report.findings.finding import Finding
from gpumond.report.views.document import Bar, Segment

MOST_REGIONS = 5

_LEAST_SHARE = 0.005
_MOST_PHASES, _MOST_LINES = 3, 3


class _Part(NamedTuple):
    name: str
    amount: float
    tone: Literal["work", "loss", "plain"]


def time_bars(job: JobFigures, findings: Sequence[Finding]) -> list[Bar]:
    bars = [_bar("The run", job.wall.total_s, list(_of_run(job, findings)), units.duration)]
    if job.steps:
        bars += _step_bars(job, findings)
    return [bar for bar in bars if bar.segments]


def _step_bars(job: JobFigures, findings: Sequence[Finding]) -> Iterator[Bar]:
    """The lead's step hides what a late rank does, so that one's step is shown too."""
    ranks = {rank.rank: rank for rank in job.ranks}
    lead = ranks[job.lead_rank]
    yield _step_bar(lead, job, findings)
    if job.working_share is not None and lead.step_ms:
        on_gpu = any(region.gpu_ms for region in job.regions if region.in_steps)
        lines = list(_by_line(job, lead.step_ms, job.working_share, on_gpu))
        yield _bar("Its GPU" if on_gpu else "By line", lead.step_ms, lines, units.millis)
    late = [finding.rank for finding in findings if finding.kind == "straggler"]
    for rank in job.ranks:
        if rank.rank in late[:1] and rank is not lead:
            yield _step_bar(rank, job, findings)


def _step_bar(rank: RankFigures, job: JobFigures, findings: Sequence[Finding]) -> Bar:
    step_ms = rank.step_ms or 0.0
    lost = {each.region for each in findings if each.kind == "input_bound"}
    lost |= {each.region for each in findings if (each.kind, each.rank) == ("straggler", rank.rank)}
    regions = [
        _Part(path.rpartition("/")[2], ms, "loss" if path in lost else "work")
        for path, ms in rank.regions_ms.items()
    ]
    parts = list(_largest(regions, MOST_REGIONS, "other regions"))
    parts.append(_Part("in no region", step_ms - sum(rank.regions_ms.values()), "plain"))
    title = f"Rank {rank.rank}'s step" if job.ranks[1:] else "A step"
    return _bar(title, step_ms, parts, units.millis)


def _bar(title: str, total: float, parts: Sequence[_Part], written: Callable[[float], str]) -> Bar:
    """Threads' regions can add up to more than the total, and then share it."""
    whole = max(total, sum(max(part.amount, 0.0) for part in parts))
    segments = []
    for number, (name, amount, tone) in enumerate(parts):
        # A region keeps the colour that it has in the charts.
        alike = ("work", "loss") if tone == "work" else (tone,)
        shade = sum(part.tone in alike for part in parts[:number])
        if amount > _LEAST_SHARE * whole:
            segments.append(Segment(name, amount / whole, written(amount), tone, shade))
    return Bar(title, written(total), segments)


def _largest(parts: Sequence[_Part], limit: int, rest: str) -> Iterator[_Part]:
    """In their own order, and then the others as one."""
    kept = sorted(parts, key=lambda part: -part.amount)[:limit]
    yield from (part for part in parts if part in kept)
    yield _Part(rest, sum(part.amount for part in parts if part not in kept), "plain")


def _of_run(job: JobFigures, findings: Sequence[Finding]) -> Iterator[_Part]:
    wall = job.wall
    hangs = [each.figures for each in findings if each.kind == "hang" and not each.figures["ended"]]
    hung_s = sum(figures["seconds"] or 0.0 for figures in hangs)
    # A step that never ends is untimed. Before the first region, a hang lies in the start-up.
    hung_later_s = min(hung_s, wall.untimed_s)
    hung_at_start_s = 0.0 if job.regions else min(hung_s - hung_later_s, wall.startup_s)
    yield _Part("start-up", wall.startup_s - hung_at_start_s, "plain")
    yield _Part("warm-up", wall.warm_up_s, "plain")
    yield _Part("training", wall.training_s - wall.warm_up_s - wall.captured_s, "work")
    yield _Part("captures", wall.captured_s, "plain")
    phases = [_Part(path, seconds, "work") for path, seconds in wall.phases_s.items()]
    yield from _largest(phases, _MOST_PHASES, "other phases")
    yield _Part("other regions" if job.steps else "regions", wall.other_regions_s, "work")
    yield _Part("untimed", wall.untimed_s - hung_later_s, "plain")
    yield _Part("hung", hung_later_s + hung_at_start_s, "loss")


def _by_line(job: JobFigures, step_ms: float, working: float, on_gpu: bool) -> Iterator[_Part]:
    """The lines' times are sampled, so they give way where the daemon measured less idling."""
    idle_ms = (1 - working) * step_ms
    by_line: dict[str, float] = defaultdict(float)
    for line in job.lines:
        by_line[str(line.location)] += line.idle_ms_per_step
    scale = min(idle_ms / (sum(by_line.values()) or 1.0), 1.0)
    dearest = sorted(by_line, key=lambda line: -by_line[line])[:_MOST_LINES]
    work = "working" if on_gpu else "in the model"
    yield _Part(f"{work} or in a collective" if job.ranks[1:] else work, working * step_ms, "work")
    for place in dearest:
        if (ms := by_line[place] * scale) > _LEAST_SHARE * step_ms:
            idle_ms -= ms
            yield _Part(f"idle at {place}" if on_gpu else place, ms, "loss")
    if on_gpu:
        yield _Part("idle elsewhere" if dearest else "idle", idle_ms, "plain")
    else:
        yield _Part("other lines", idle_ms, "plain")

"""Which lines are drawn, in which panels, and on which scale."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from gpumond.model.region_stats import Site
from gpumond.report.analyse.account import Account
from gpumond.report.analyse.downsample import Curve
from gpumond.report.analyse.hardware import Hardware
from gpumond.report.analyse.ranks import Rank
from gpumond.report.analyse.steps.series import BATCHES_CHARTED, BatchTime, StepBatch
from gpumond.report.findings.finding import Finding
from gpumond.report.period import Period
from gpumond.report.views.time_bars import MOST_REGIONS

RANKS_DRAWN, GPUS_DRAWN = 4, 16

GREY = -1
_FEW_GPUS = 2  # with more, each gets one line in a panel
_MOST_IN_USUAL, _MOST_IN_LASTING = 6.0, 1.5
_LASTING_DOTS = 3
_HEADROOM = 1.15
_GAP_IN_STEPS, _GAP_SHARE_OF_RUN = 3.0, 0.002

Dots = list[tuple[float, float | None]]
"""Times and values, with None for a gap."""


class Line(NamedTuple):
    name: str
    dots: Dots
    colour: int | None  # None for one of many that are only the background
    dotted: bool = False


class Panel(NamedTuple):
    """Every scale is linear and begins at 0, so that four times as much is four times as high."""

    title: str
    lines: Sequence[Line]
    top: float | None = None


def panels_of(account: Account, findings: Sequence[Finding]) -> list[Panel]:
    """The ranks and GPUs that findings name come first."""
    numbers = [finding.rank for finding in findings if finding.rank is not None]
    blamed = [rank for number in numbers for rank in account.ranks if rank.number == number]
    ranks = list(dict.fromkeys([*blamed, *filter(None, [account.lead]), *account.ranks]))
    ranks = ranks[:RANKS_DRAWN]
    labels = {finding.gpu for finding in findings}
    named = [gpu for gpu in account.gpus if gpu.name in labels or set(gpu.ranks) & set(numbers)]
    gpus = list(dict.fromkeys([*named, *_oddest_first(account.gpus)]))[:GPUS_DRAWN]
    panels = [
        *_of_steps(ranks),
        *_of_gpus(gpus, named, ranks),
        *_of_hosts(account.hosts[:RANKS_DRAWN], ranks),
    ]
    panels = [panel._replace(lines=[each for each in panel.lines if each.dots]) for panel in panels]
    return [panel for panel in panels if panel.lines]


def _oddest_first(gpus: Sequence[Hardware]) -> Sequence[Hardware]:
    """By their utilization, if there are too many to draw all."""
    if len(gpus) <= GPUS_DRAWN:
        return gpus
    busy = {gpu: gpu.in_scope.mean("utilization") or 0.0 for gpu in gpus}
    usual = statistics.median(busy.values())
    return sorted(gpus, key=lambda gpu: -abs(busy[gpu] - usual))


def batches_of(rank: Rank) -> list[StepBatch]:
    return rank.steps.warm_up + rank.steps.series.batches(BATCHES_CHARTED)


def _whose(name: str, rank: Rank, ranks: Sequence[Rank]) -> str:
    return f"{name}, rank {rank.number}" if ranks[1:] else name


def _of_steps(ranks: Sequence[Rank]) -> Iterator[Panel]:
    if not ranks:
        return
    shown = next(filter(batches_of, ranks), ranks[0])
    means = [
        Line(_whose("mean", rank, ranks), _step_dots(rank, lambda batch: batch.step), colour)
        for colour, rank in enumerate(ranks)
    ]
    longest = Line("longest", _step_dots(shown, _longest), ranks.index(shown), dotted=True)
    yield Panel("Step, ms", [*means, longest], _top(means, shown, beside=longest.dots))
    if regions := _region_lines(shown):
        title = f"Regions of rank {shown.number}" if ranks[1:] else "Regions"
        yield Panel(f"{title}, ms a step", regions, _top(regions, shown))
    else:
        calls = enumerate(shown.call_curves.items())
        yield Panel("Regions, ms a call", [Line(path, _dots(c), n) for n, (path, c) in calls])


def _longest(batch: StepBatch) -> BatchTime:
    """`slowest_ms` is the host's, which is below the GPU's mean while the host runs ahead."""
    ms = max(batch.slowest_ms, batch.step.most_ms)
    return BatchTime(least_ms=ms, most_ms=ms)


def _region_lines(rank: Rank) -> list[Line]:
    """Of the regions that the step's bar has. One that did not run took no time."""
    totals: dict[Site, float] = defaultdict(float)
    for batch in batches_of(rank):
        for site, time in batch.regions.items():
            if site.parent == site.step:
                totals[site] += time.ms
    dearest = sorted(totals, key=lambda site: -totals[site])[:MOST_REGIONS]

    def line(site: Site, colour: int) -> Line:
        dots = _step_dots(rank, lambda batch: batch.regions.get(site, BatchTime(least_ms=0.0)))
        return Line(site.path, dots, colour)

    def rest(batch: StepBatch) -> BatchTime:
        drawn_ms = sum(time.ms for site, time in batch.regions.items() if site in dearest)
        rest_ms = max(batch.step.ms - drawn_ms, 0.0) / batch.count
        return BatchTime(least_ms=rest_ms, most_ms=rest_ms)

    lines = [line(site, n) for n, site in enumerate(site for site in totals if site in dearest)]
    if lines:
        name = "the rest" if len(totals) > MOST_REGIONS else "in no region"
        lines.append(Line(name, _step_dots(rank, rest), GREY, dotted=True))
    return lines


def gaps_of(rank: Rank) -> dict[int, Period]:
    """The times without steps, such as evaluations, by the place of the batch that ends after."""
    least_s, gaps = _GAP_SHARE_OF_RUN * rank.period.length_s, {}
    for place, (before, batch) in enumerate(itertools.pairwise(batches_of(rank)), 1):
        gap = Period(before.ended, batch.ended - batch.step.host_ms / 1e3)
        step_s = min(before.step_ms, batch.step_ms) / 1e3
        if gap.length_s > max(_GAP_IN_STEPS * step_s, least_s, batch.step.host_ms / 1e3 / 2):
            gaps[place] = gap
    return gaps


def _step_dots(rank: Rank, time_in: Callable[[StepBatch], BatchTime]) -> Dots:
    dots: Dots = []
    gaps = gaps_of(rank)
    for place, batch in enumerate(batches_of(rank)):
        if place in gaps:
            dots.append((gaps[place].since, None))
        time = time_in(batch)
        dots += [(batch.ended, ms) for ms in sorted({time.least_ms, time.most_ms})]
    return dots


def _top(lines: Sequence[Line], rank: Rank, beside: Dots | None = None) -> float | None:
    """Neither the warm-up nor spikes, such as checkpoints, may press the other steps flat.

    The dots `beside` the lines get room only where they lie near.
    """
    warm_until = max((batch.ended for batch in rank.steps.warm_up), default=0.0)
    series = [[ms for at, ms in line.dots if ms is not None and at > warm_until] for line in lines]
    if not any(map(any, series)):
        return None
    usual = max(sorted(times)[len(times) // 10] for times in series if times)
    lasting = max(_lasting(times) for times in series if times)
    limit = max(_MOST_IN_USUAL * usual, _MOST_IN_LASTING * lasting)
    highest = max(ms for times in series for ms in times if ms <= limit)
    near = [ms for _, ms in beside or [] if ms and ms <= _MOST_IN_LASTING * highest]
    return _HEADROOM * max([highest, *near])


def _lasting(times: Sequence[float]) -> float:
    """The highest level that a line keeps for a while."""
    starts = range(max(len(times) - _LASTING_DOTS, 0) + 1)
    return max(min(times[start : start + _LASTING_DOTS]) for start in starts)


def _of_gpus(
    gpus: Sequence[Hardware], named: Sequence[Hardware], ranks: Sequence[Rank]
) -> Iterator[Panel]:
    are_few = len(gpus) <= _FEW_GPUS
    coloured = gpus if are_few or not named else named

    def lines(tag: str, suffix: str = "", *, dotted: bool = False) -> list[Line]:
        return [
            Line(gpu.name + suffix, _dots(gpu.curves[tag]), n if gpu in coloured else None, dotted)
            for n, gpu in enumerate(gpus)
        ]

    busy, memory = lines("utilization"), lines("memory_used/peak", ", peak" if are_few else "")
    if are_few:
        busy += lines("utilization/sm", ", SMs", dotted=True)
        memory += _memory_lines("tensors", ranks, dotted=True)
    yield Panel("GPU utilization, %", busy, top=105)
    yield Panel("GPU memory, MiB", memory)
    yield Panel("Power, W", lines("power/watts"))
    yield Panel("Temperature, °C", lines("temperature/celsius"))


def _of_hosts(hosts: Sequence[Hardware], ranks: Sequence[Rank]) -> Iterator[Panel]:
    cpus = [Line(h.header.host, _dots(h.curves["cpu/percent"]), n) for n, h in enumerate(hosts)]
    yield Panel("Host CPU, %", cpus, top=105)
    yield Panel("Host memory, MiB", _memory_lines("RSS", ranks))


def _memory_lines(name: str, ranks: Sequence[Rank], *, dotted: bool = False) -> list[Line]:
    return [
        Line(_whose(name, rank, ranks), _dots(rank.memory_curves[name]), colour, dotted)
        for colour, rank in enumerate(ranks)
    ]


def _dots(curve: Curve) -> Dots:
    return list(curve.dots())

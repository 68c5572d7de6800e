"""Which lines are drawn, in which panels, and on which scale."""

import itertools
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from gpumond.model.region_stats import Site
from gpumond.report.analyse.account import Account
from gpumond.report.analyse.downsample import Curve
from gpumond.report.analyse.hardware import Hardware
from gpumond.report.analyse.ranks import REGIONS_CHARTED, Rank
from gpumond.report.analyse.series import BATCHES_CHARTED, BatchTime, StepBatch
from gpumond.report.findings.finding import Finding
from gpumond.report.period import Period

RANKS_DRAWN, GPUS_DRAWN = 4, 16

GREY = -1
_FEW_GPUS = 2  # with more, each gets one line in a panel
_MOST_IN_MEDIANS = 6.0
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
    ranks = list(dict.fromkeys([*filter(None, [account.lead]), *blamed, *account.ranks]))
    labels = {finding.gpu for finding in findings}
    named = [gpu for gpu in account.gpus if gpu.name in labels or set(gpu.ranks) & set(numbers)]
    gpus = list(dict.fromkeys([*named, *account.gpus]))[:GPUS_DRAWN]
    panels = [
        *_of_steps(ranks[:RANKS_DRAWN], next(iter(blamed), None)),
        *_of_gpus(gpus, named, ranks[:RANKS_DRAWN]),
        *_of_hosts(account.hosts[:RANKS_DRAWN], ranks[:RANKS_DRAWN]),
    ]
    panels = [panel._replace(lines=[each for each in panel.lines if each.dots]) for panel in panels]
    return [panel for panel in panels if panel.lines]


def batches_of(rank: Rank) -> list[StepBatch]:
    return rank.steps.warm_up + rank.steps.series.batches(BATCHES_CHARTED)


def _whose(name: str, rank: Rank, ranks: Sequence[Rank]) -> str:
    return f"{name}, rank {rank.number}" if ranks[1:] else name


def _of_steps(ranks: Sequence[Rank], blamed: Rank | None) -> Iterator[Panel]:
    if not ranks:
        return
    lead = ranks[0]
    means = [
        Line(_whose("mean", rank, ranks), _step_dots(rank, lambda batch: batch.step), colour)
        for colour, rank in enumerate(ranks)
    ]
    longest = Line("longest", _step_dots(lead, _longest), 0, dotted=True)
    yield Panel("Step, ms", [*means, longest], _top(means, lead))
    shown = blamed or lead
    if regions := _region_lines(shown):
        title = f"Regions of rank {shown.number}" if ranks[1:] else "Regions"
        yield Panel(f"{title}, ms a step", regions, _top(regions, shown))
    else:
        calls = enumerate(shown.call_curves.items())
        yield Panel("Regions, ms a call", [Line(path, _dots(c), n) for n, (path, c) in calls])


def _longest(batch: StepBatch) -> BatchTime:
    return BatchTime(least_ms=batch.slowest_ms, most_ms=batch.slowest_ms)


def _region_lines(rank: Rank) -> list[Line]:
    """Of the first regions that lie directly in the step. One that did not run took no time."""

    def line(site: Site, colour: int) -> Line:
        dots = _step_dots(rank, lambda batch: batch.regions.get(site, BatchTime(least_ms=0.0)))
        return Line(site.path, dots, colour)

    sites = {s: None for batch in batches_of(rank) for s in batch.regions if s.parent == s.step}
    lines = [line(site, colour) for colour, site in enumerate(list(sites)[:REGIONS_CHARTED])]
    if lines:
        lines.append(Line("in no region", _step_dots(rank, _in_no_region), GREY, dotted=True))
    return lines


def _in_no_region(batch: StepBatch) -> BatchTime:
    inside_ms = sum(time.ms for site, time in batch.regions.items() if site.parent == site.step)
    rest_ms = max(batch.step.ms - inside_ms, 0.0) / batch.count
    return BatchTime(least_ms=rest_ms, most_ms=rest_ms)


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


def _top(lines: Sequence[Line], rank: Rank) -> float | None:
    """Neither the warm-up nor a few spikes may press the other steps flat."""
    warm_until = max((batch.ended for batch in rank.steps.warm_up), default=0.0)
    series = [sorted(ms for at, ms in line.dots if ms and at > warm_until) for line in lines]
    series = [times for times in series if times]
    if not series:
        return None
    median = max(map(statistics.median, series))
    mostly = max(times[int(0.95 * (len(times) - 1))] for times in series)
    limit = max(_MOST_IN_MEDIANS * median, mostly)
    return _HEADROOM * max(ms for times in series for ms in times if ms <= limit)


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

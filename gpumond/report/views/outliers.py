"""Choosing the rows of a table that is too long to read: those that stand out."""

import statistics
from collections import Counter
from collections.abc import Collection, Sequence

from gpumond.report.analyse.gpu_figures import GpuFigures
from gpumond.report.analyse.job_figures import RankFigures
from gpumond.report.findings.finding import Finding
from gpumond.report.views.document import Block, Table

_ALL_UP_TO = 16
_SHOWN = 10
_APART_FROM = 0.05  # of the median


def odd_ranks(table: Table, ranks: Sequence[RankFigures], found: Sequence[Finding]) -> list[Block]:
    paths = {path for rank in ranks for path in rank.regions_ms}
    figures = [
        [
            rank.steps,
            rank.step_ms,
            rank.cuda_peak_mib,
            rank.rss_mib,
            *map(rank.regions_ms.get, paths),
        ]
        for rank in ranks
    ]
    blamed = {finding.rank for finding in found}
    named = [row for row, rank in enumerate(ranks) if rank.rank in blamed]
    return _outliers(table, figures, [rank.state for rank in ranks], named)


def odd_gpus(table: Table, gpus: Sequence[GpuFigures], found: Sequence[Finding]) -> list[Block]:
    figures = [
        [gpu.utilization, gpu.sm_activity, gpu.peak_memory_mib, gpu.watts, _throttled(gpu)]
        for gpu in gpus
    ]
    labels, ranks = {finding.gpu for finding in found}, {finding.rank for finding in found}
    named = [n for n, gpu in enumerate(gpus) if gpu.label in labels or ranks & set(gpu.ranks)]
    return _outliers(table, figures, [bool(gpu.incidents) for gpu in gpus], named)


def _throttled(gpu: GpuFigures) -> float:
    return sum(filter(None, gpu.throttled_percent.values()))


def _outliers(
    table: Table,
    figures: Sequence[Sequence[float | None]],
    states: Sequence[object],
    named: Collection[int],
) -> list[Block]:
    """`figures` and `states` go by row. `named` are the rows that findings point to."""
    if len(table.rows) <= _ALL_UP_TO:
        return [table]
    distances = [_distances(column) for column in zip(*figures, strict=True)]
    farthest = [max(row, default=0.0) for row in zip(*distances, strict=True)]
    usual = Counter(states).most_common(1)[0][0]
    rows = range(len(table.rows))
    odd = [n for n in rows if n in named or states[n] != usual or farthest[n] >= _APART_FROM]
    odd.sort(key=lambda n: (n not in named, states[n] == usual, -farthest[n]))
    shown = odd[:_SHOWN]
    typical = min((n for n in rows if n not in shown), key=farthest.__getitem__)
    which = (
        f"The {len(shown)} that stand out most, and then one" if shown else "None stands out. One"
    )
    note = f"{which} that is typical of the {len(rows):,}. All are in --json."
    return [
        Table(table.heading, [table.rows[n] for n in [*shown, typical]], table.text_columns),
        note,
    ]


def _distances(column: Sequence[float | None]) -> list[float]:
    """From the median, as a share of it. Figures below 1 differ by much and matter little."""
    known = [figure for figure in column if figure is not None]
    middle = statistics.median(known) if known else 0.0
    return [0.0 if each is None else abs(each - middle) / max(abs(middle), 1.0) for each in column]

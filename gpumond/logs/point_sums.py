"""Adding points up while they are rows of numbers: making objects of each takes far longer."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from operator import itemgetter
from typing import Any, NamedTuple

from gpumond.logs.entries import Entry, Record
from gpumond.logs.job_records import decode_point, decode_site
from gpumond.model.points import Allocator, Pauses, Point, Steps, Throughput
from gpumond.model.region_stats import MEMORY, SUMS, TIMES, Measure, RegionStats

Row = Sequence[Any]

_SUMS = len(SUMS)
_FIGURES = 4  # of a measure, before its histogram


class Glance(NamedTuple):
    """What tells whether a point is like the one before."""

    phases: set[str | None]
    longest_gc_ms: float
    stepping: tuple[float, float] | None  # when its steps began and ended


def glance_at(entry: Entry) -> Glance | None:
    """None unless the entry holds one point, and no other record."""
    try:
        (note,) = entry.notes
        if not isinstance(note, Record) or note.kind != "point":
            return None
        fields, now = note.data, entry.wall_time
        steps, pauses = fields.get("steps"), fields.get("gc")
        return Glance(
            {row[0][4] for row in fields.get("regions", ())},
            float(pauses[2]) if pauses else 0.0,
            (now + steps[3], now + steps[4]) if steps else None,
        )
    except (LookupError, TypeError, ValueError):
        return None


def sum_points(entries: Iterable[Entry]) -> Point:
    """One point for consecutive ones of a run. Raises ValueError if any is malformed."""
    total = _PointSum()
    try:
        for entry in entries:
            total.add(entry.records("point")[0], entry.wall_time)
        return total.point()
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"a point is malformed: {error!r}") from error


class _PointSum:
    """Its levels are the last that were read between steps, except for those that are peaks."""

    def __init__(self) -> None:
        self._regions: dict[Row, _RegionSum] = defaultdict(_RegionSum)
        self._throughput: dict[str, Throughput] = defaultdict(Throughput)
        self._rows: dict[str, list[Any]] = {"cuda": [], "rss": [], "gc": []}
        self._steps: list[tuple[float, Row]] = []
        self._levels: Mapping[str, Any] = {}
        self._began, self._ended = math.inf, -math.inf

    def add(self, fields: Mapping[str, Any], wall_time: float) -> None:
        if not self._levels:
            self._began = wall_time + fields["span"][0]
        self._ended = wall_time + fields["span"][1]
        for row in fields.get("regions", ()):
            self._regions[tuple(row[0])].add(row)
        for phase, row in fields.get("counts", {}).items():
            self._throughput[phase].add(row[0], row[1])
        for name, rows in self._rows.items():
            if name in fields:
                rows.append(fields[name])
        if "steps" in fields:
            self._steps.append((wall_time, fields["steps"]))
        if "between" in fields or "between" not in self._levels:
            self._levels = fields

    def point(self) -> Point:
        levels = decode_point({**self._levels, "regions": ()}, 0.0)
        return dataclasses.replace(
            levels,
            began=self._began,
            ended=self._ended,
            regions={decode_site(site): rows.stats() for site, rows in self._regions.items()},
            steps=_steps(self._steps) if self._steps else None,
            throughput=dict(self._throughput),
            allocator=levels.allocator and _with_peaks(levels.allocator, self._rows["cuda"]),
            pauses=_pauses(self._rows["gc"]) if self._rows["gc"] else None,
            most_rss_mib=max(self._rows["rss"], default=None),
        )


def _steps(timed: Sequence[tuple[float, Row]]) -> Steps:
    (first_time, first), (last_time, last), rows = timed[0], timed[-1], [row for _, row in timed]
    count, slowest = sum(map(itemgetter(2), rows)), max(rows, key=itemgetter(6))
    began, ended = first_time + first[3], last_time + last[4]
    return Steps(first[0], last[1], count, began, ended, slowest[5], slowest[6])


def _with_peaks(level: Allocator, rows: Sequence[Row]) -> Allocator:
    allocated_mib, reserved_mib, peak_mib, retries, ooms, *_ = map(max, zip(*rows, strict=False))
    return Allocator(level.allocated_mib, reserved_mib, max(peak_mib, allocated_mib), retries, ooms)


def _pauses(rows: Sequence[Row]) -> Pauses:
    counts, totals_ms, longest_ms, *_ = zip(*rows, strict=False)
    return Pauses(sum(counts), sum(totals_ms), max(longest_ms))


class _RegionSum:
    """Each cell of the rows lies end to end with its like, so that a figure's column is a slice."""

    def __init__(self) -> None:
        self._cells: list[list[Any]] = [[] for _ in range(1 + len(TIMES + MEMORY))]
        self._histograms: list[dict[int, int]] = [{} for _ in TIMES + MEMORY]

    def add(self, row: Row) -> None:
        """Spelt out, which is three times as fast as a loop."""
        sums, host, gpu, lag, delta, peak, rss = self._cells
        if len(row[2]) > _FIGURES or len(row[3]) > _FIGURES or len(row[4]) > _FIGURES:
            row = [*row[:2], *map(_split_off, row[2:], self._histograms)]
        sums += row[1][:_SUMS]
        host += row[2]
        gpu += row[3]
        lag += row[4]
        delta += row[5][:_FIGURES]
        peak += row[6][:_FIGURES]
        rss += row[7][:_FIGURES]

    def stats(self) -> RegionStats:
        sums, *measures = self._cells
        fields: list[Any] = [sum(sums[column::_SUMS]) for column in range(_SUMS)]
        fields += map(_measure, measures, self._histograms)
        return RegionStats(*fields)


def _split_off(measure: Row, buckets: dict[int, int]) -> Row:
    """Adds a measure's histogram to `buckets`, and gives the rest."""
    if len(measure) > _FIGURES:
        for bucket, weight in zip(accumulate(measure[4]), measure[5], strict=True):
            buckets[bucket] = buckets.get(bucket, 0) + weight
    return measure[:_FIGURES] if measure and measure[0] else ()


def _measure(figures: list[Any], buckets: dict[int, int]) -> Measure:
    measured, weights, totals, maxima = (figures[column::_FIGURES] for column in range(_FIGURES))
    maximum = max(maxima, default=-math.inf)
    return Measure(sum(measured), sum(weights), sum(totals), maximum, buckets)

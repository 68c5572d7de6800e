"""The client's values as records, and back. docs/log-format.md defines them."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from gpumond.logs.entries import Entry, Record
from gpumond.logs.records import probe_records, vitals
from gpumond.logs.records.typed import typed
from gpumond.model.captures import CaptureNote
from gpumond.model.health.heartbeats import Vital
from gpumond.model.parsing import from_fields
from gpumond.model.points import (
    Allocator,
    Ending,
    Launch,
    OutOfMemory,
    Pauses,
    Point,
    Steps,
    Throughput,
)
from gpumond.model.region_stats import MEMORY, SUMS, TIMES, Measure, RegionStats, Site
from gpumond.model.roles import role_of_path

JobValue = Launch | Point | OutOfMemory | Ending | CaptureNote | Vital

_KINDS = {Launch: "launch", OutOfMemory: "oom", Ending: "ending", CaptureNote: "capture"}


def encode(value: JobValue, wall_time: float) -> Record:
    """The record for an entry of this `wall_time`, from which a point's times count."""
    if isinstance(value, Point):
        return Record("point", _point_fields(value, wall_time))
    if isinstance(value, Vital):
        return vitals.encode(value)
    return Record(_KINDS[type(value)], dataclasses.asdict(value))


def decode(entry: Entry) -> Iterator[JobValue]:
    """The client's values in `entry`. Raises ValueError if one is malformed."""
    try:
        for record in entry.notes:
            if not isinstance(record, Record):
                continue
            kind, data = record.kind, record.data
            if kind == "point":
                yield _point(data, entry.wall_time)
            elif kind == "oom":
                allocator = data["allocator"] and from_fields(Allocator, data["allocator"])
                yield from_fields(OutOfMemory, data, allocator=allocator)
            elif kind == "launch":
                yield from_fields(Launch, data)
            elif kind == "ending":
                yield from_fields(Ending, data)
            elif kind == "capture":
                yield typed(CaptureNote, data)
            elif kind in vitals.KINDS:
                yield vitals.decode(record)
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"a record of the client is malformed: {error!r}") from error


def _short(number: float, digits: int = 5) -> float:
    """Digits do not compress, and a run writes these all day."""
    if isinstance(number, int):
        return number
    rounded = float(f"{number:.{digits}g}")
    return int(rounded) if rounded.is_integer() else rounded


def _point_fields(point: Point, wall_time: float) -> dict[str, Any]:
    def offsets(span: Point | Steps) -> list[float]:
        return [round(span.began - wall_time, 4), round(span.ended - wall_time, 4)]

    def slowest(steps: Steps) -> list[float]:
        return [steps.slowest, _short(steps.slowest_ms)]

    steps, allocator, pauses = point.steps, point.allocator, point.pauses
    shared_mib = point.shared_mib and round(point.shared_mib)
    fields = {
        "span": offsets(point),
        "regions": [_region_row(site, stats) for site, stats in point.regions.items()],
        "steps": steps and [steps.first, steps.last, steps.count, *offsets(steps), *slowest(steps)],
        "counts": {
            phase: [_short(counted.seconds), counted.counts]
            for phase, counted in point.throughput.items()
        },
        "cuda": allocator and [each and round(each, 3) for each in dataclasses.astuple(allocator)],
        "rss": point.rss_mib and round(point.rss_mib, 3),
        "between": int(point.at_step_end),
        "read": point.read_after_step is not None and [point.read_after_step, shared_mib],
        "auto": point.source,
        "captured": point.captured_s is not None and [_short(point.captured_s)],
        "probed": point.probed and probe_records.encode(point.probed),
        "gc": pauses and [_short(figure, 3) for figure in dataclasses.astuple(pauses)],
    }
    return {name: value for name, value in fields.items() if value}


def _point(fields: Mapping[str, Any], wall_time: float) -> Point:
    began, ended = wall_time + fields["span"][0], wall_time + fields["span"][1]
    steps = None
    if row := fields.get("steps"):
        steps = Steps(row[0], row[1], row[2], wall_time + row[3], wall_time + row[4], *row[5:7])
    read_after_step, shared_mib = fields.get("read", (None, None))[:2]
    return Point(
        began,
        ended,
        regions=_regions(fields.get("regions", ())),
        steps=steps,
        throughput={phase: Throughput(*row[:2]) for phase, row in fields.get("counts", {}).items()},
        allocator=Allocator(*fields["cuda"][:5]) if "cuda" in fields else None,
        rss_mib=fields.get("rss"),
        at_step_end="between" in fields,
        pauses=_pauses(fields["gc"], fields.get("regions", ())) if "gc" in fields else None,
        read_after_step=read_after_step,
        shared_mib=shared_mib,
        source=fields.get("auto"),
        probed=probe_records.decode(fields["probed"]) if "probed" in fields else None,
        captured_s=float(fields["captured"][0]) if "captured" in fields else None,
    )


def _pauses(row: Sequence[Any], regions: Sequence[Any]) -> Pauses:
    """The first release did not say which fell in steps. Beside a phase, none is taken to."""
    if len(row) == 3 and not any(region[0][4] for region in regions):
        return Pauses(*row, *row[1:])
    return Pauses(*row[:5])


def _region_row(site: Site, stats: RegionStats) -> list[Any]:
    sums = [_short(getattr(stats, name)) for name in SUMS]
    role_is_plain = site.role in ("other", site.path) and site.role == role_of_path(site.path)
    row = site[:-1] if role_is_plain else site  # which saves 1 MB a day
    return [row, sums, *(_measure_row(getattr(stats, name)) for name in TIMES + MEMORY)]


def _regions(rows: Sequence[Any]) -> dict[Site, RegionStats]:
    regions = {}
    for row in rows:
        figures = row[1][: len(SUMS)]
        for measure in row[2:8]:
            figures.append(Measure(*measure) if len(measure) <= 4 else _with_histogram(measure))
        regions[_site(*row[0])] = RegionStats(*figures)
    return regions


@functools.lru_cache(maxsize=4096)
def _site(*row: Any) -> Site:
    """Without a role, as in all of the first release's logs, the PATH gives it."""
    path, kind, parent, step, phase, *later = row
    return Site(path, kind, parent, step, phase, later[0] if later else role_of_path(path))


def _measure_row(measure: Measure) -> list[Any]:
    if not measure.measured and not measure.buckets:
        return []
    maximum = _short(measure.maximum, 4) if measure.measured else None
    row: list[Any] = [measure.measured, measure.weight, _short(measure.total), maximum]
    if buckets := sorted(measure.buckets):
        gaps = [after - before for before, after in itertools.pairwise([0, *buckets])]
        row += [gaps, [measure.buckets[bucket] for bucket in buckets]]
    return row


def _with_histogram(row: Sequence[Any]) -> Measure:
    buckets = dict(zip(itertools.accumulate(row[4]), row[5], strict=True))
    return Measure(row[0], row[1], row[2], row[3] if row[0] else -math.inf, buckets)

"""A long run's points are summed as they are read. No figure may show it."""

import json

import pytest

from gpumond.logs.entries import Entry, Record
from gpumond.logs.job_records import decode, encode
from gpumond.logs.point_sums import sum_points
from gpumond.model.points import Allocator, Pauses, Point, Steps, Throughput
from gpumond.model.region_stats import Measure, RegionStats, Site
from gpumond.report.build import Request, build_report
from gpumond.report.load import reading, stretches
from tests.report.simulation import running, watch

SITE = Site("forward", "region", "step", "step")


def entry_of(number, stats, **fields):
    began = 1000.0 + number
    steps = Steps(number, number, 1, began, began + 1, number, 1000 + number % 2)
    point = Point(began, began + 1, {SITE: stats}, steps, {"": Throughput(1, {"n": 2})}, **fields)
    data = json.loads(json.dumps(encode(point, began + 2).data))
    return Entry(number, began + 2, notes=[Record("point", data)])


ENTRIES = [
    entry_of(
        0,
        RegionStats(
            2, 1, host_ms=Measure(2, 2, 9, 5, {300: 2}), rss_delta_mib=Measure(1, 2, -6, -3)
        ),
        allocator=Allocator(70, 90, 60, 0, 0),
        rss_mib=900,
        pauses=Pauses(1, 4, 4),
    ),
    entry_of(
        1,
        RegionStats(1, host_ms=Measure(1, 1, 7, 7), gpu_ms=Measure(buckets={5: 1, 300: 3})),
        allocator=Allocator(10, 20, 30, 1, 0),
        rss_mib=500,
        at_step_end=True,
        read_after_step=1,
        shared_mib=100,
    ),
    entry_of(
        2,
        RegionStats(1, host_ms=Measure(1, 1, 5, 5, {300: 1, 301: 1})),
        allocator=Allocator(40, 50, 30, 2, 1),
        rss_mib=600,
        pauses=Pauses(2, 3, 2),
    ),
]


def test_a_sum_has_the_totals_the_peaks_and_the_last_levels_between_steps():
    merged = RegionStats()
    for entry in ENTRIES:
        merged.merge(next(decode(entry)).regions[SITE])
    assert sum_points(ENTRIES) == Point(
        began=1000,
        ended=1003,
        regions={SITE: merged},
        steps=Steps(0, 2, 3, 1000, 1003, 1, 1001),
        throughput={"": Throughput(3, {"n": 6})},
        allocator=Allocator(10, 90, 70, 2, 1),
        rss_mib=500,
        at_step_end=True,
        pauses=Pauses(3, 7, 4),
        read_after_step=1,
        shared_mib=100,
        most_rss_mib=900,
    )


def test_a_sum_passes_over_what_later_versions_add_to_rows():
    def grown(entry):
        data = json.loads(json.dumps(entry.notes[0].data))
        for row in data["regions"]:
            for cell in [*row[:2], *(measure for measure in row[2:] if len(measure) > 4)]:
                cell.append(7)
            row.append([7])
        for name in data.keys() & {"steps", "cuda", "gc", "read"}:
            data[name].append(7)
        return Entry(entry.step, entry.wall_time, notes=[Record("point", data)])

    assert sum_points(map(grown, ENTRIES)) == sum_points(ENTRIES)


@pytest.mark.parametrize("data", [{}, {"span": [0, 0], "regions": [[[1]]]}, {"span": [0, "x"]}])
def test_a_malformed_point_in_a_sum_is_a_value_error(data):
    with pytest.raises(ValueError, match="malformed"):
        sum_points([*ENTRIES, Entry(3, 1005, notes=[Record("point", data)])])


@pytest.fixture(scope="module")
def eventful(tmp_path_factory):
    """A leak, a slow start, pauses, collections, evaluations, a break, and a spike of RSS."""
    logdir = tmp_path_factory.mktemp("eventful")
    with running(logdir) as rank:
        for _ in range(2):
            for number in rank.timer.steps(rank.loader(250, 400)):
                rank.rss_mib += 1 + 5000 * ((number == 111) - (number == 112))
                with rank.timer("forward"):
                    rank.work(9000 if number in (0, 77) else 1700, 1600)
                if number % 90 == 50:
                    rank.collect_garbage(700)
                if number % 100 == 99:
                    with rank.timer.phase("eval"):
                        rank.work(20_000, 15_000)
                rank.timer.count(samples=8)
            rank.wait(3000)
    watch(logdir, rank)
    return logdir


def read(logdir, monkeypatch, fewest_stretches):
    sums = []
    monkeypatch.setattr(stretches, "FEWEST_STRETCHES", fewest_stretches)
    monkeypatch.setattr(reading, "sum_points", lambda each: sums.append(1) or sum_points(each))
    report, case = build_report(Request([logdir]), traced=True)
    return json.loads(report.to_json()), case.lead, len(sums)


def leaves(tree, path=""):
    if not isinstance(tree, dict | list):
        return {path: tree}
    branches = tree.items() if isinstance(tree, dict) else enumerate(tree)
    return {k: v for name, each in branches for k, v in leaves(each, f"{path}/{name}").items()}


def test_summing_changes_no_figure_and_no_line(eventful, monkeypatch):
    apart, rank_apart, no_sums = read(eventful, monkeypatch, 10**9)
    summed, rank, sums = read(eventful, monkeypatch, 32)
    assert (no_sums, sums > 30) == (0, True)

    def totals(report):
        figures = leaves(report["job"]).items()
        return {k: v for k, v in figures if isinstance(v, int | float) and "noise" not in k}

    assert totals(summed) == pytest.approx(totals(apart), rel=1e-3)
    assert [f["title"] for f in summed["findings"]] == [f["title"] for f in apart["findings"]]
    assert "memory_leak" in [finding["kind"] for finding in summed["findings"]]
    assert summed["job"]["ranks"][0]["rss_mib"] > 7000
    assert rank.steps.long_gc_ms == rank_apart.steps.long_gc_ms == 6 * 700
    assert rank.steps.slowest.slowest == rank_apart.steps.slowest.slowest
    assert rank.steps.spans.items == rank_apart.steps.spans.items
    assert list(rank.traces.step_ms.dots()) == list(rank_apart.traces.step_ms.dots())

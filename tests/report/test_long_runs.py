"""A long run is summed in bounded memory. No figure may show it."""

import json
import os
from pathlib import Path

import pytest

from gpumond.logs.entries import Entry, Header, Record, Run
from gpumond.logs.records.job_records import encode
from gpumond.logs.writer import RunWriter
from gpumond.model.points import Allocator, Launch, Pauses, Point, Steps, Throughput
from gpumond.model.region_stats import Measure, RegionStats, Site
from gpumond.report.analyse import ranks
from gpumond.report.build import Request, build_report
from gpumond.report.period import Period
from gpumond.report.views import charts
from tests.report.simulation import running, watch
from tests.report.test_commands import gpumond
from tests.support.documents import leaves

STEP, FORWARD = Site("step", "step", None, "step"), Site("forward", "region", "step", "step")


def record_of(number, forward, **fields):
    began, ms = 1000.0 + number, 900 + number % 2
    steps = Steps(number, number, 1, began, began + 1, number, ms)
    regions = {FORWARD: forward, STEP: RegionStats(1, host_ms=Measure(1, 1, ms, ms))}
    point = Point(began, began + 1, regions, steps, {"": Throughput(1, {"n": 2})}, **fields)
    return json.loads(json.dumps(encode(point, began + 2).data))


def records():
    rss_delta = Measure(1, 2, -6, -3)
    return [
        record_of(
            0,
            RegionStats(2, 1, host_ms=Measure(2, 2, 9, 5, {300: 2}), rss_delta_mib=rss_delta),
            allocator=Allocator(70, 90, 60, 0, 0),
            rss_mib=900,
            pauses=Pauses(1, 4, 4),
        ),
        record_of(
            1,
            RegionStats(1, host_ms=Measure(1, 1, 7, 7), gpu_ms=Measure(buckets={5: 1, 300: 3})),
            allocator=Allocator(10, 20, 30, 1, 0),
            rss_mib=500,
            at_step_end=True,
            read_after_step=1,
            shared_mib=100,
        ),
        record_of(
            2,
            RegionStats(1, host_ms=Measure(1, 1, 5, 5, {300: 1, 301: 1})),
            allocator=Allocator(40, 50, 30, 2, 1),
            rss_mib=600,
            pauses=Pauses(2, 3, 2),
        ),
    ]


def summed(logdir, points, name="job"):
    """The report of these points, and their rank. Its period begins after a first, empty one."""
    writer = RunWriter(logdir)
    run = Run(Path("jobs/job/rank0-gpu_0"), Header("job", "node", 0, job=name))
    launch = encode(Launch(name, 1, 990, name), 990)
    for step, data in enumerate([{"span": [-1, -1]}, *points]):
        writer.write(run, Entry(step, 1001 + step, {"x": 1}, [Record("point", data)], [launch]))
    writer.close()
    report, account = build_report(Request([logdir], period=Period(since=1001.5)))
    return report, account.lead


def test_points_add_up_to_totals_peaks_and_the_levels_between_steps(logdir):
    report, rank = summed(logdir, records())
    assert rank.steps.regions[FORWARD] == RegionStats(
        calls=4,
        raised=1,
        host_ms=Measure(4, 4, 21, 7, {300: 3, 301: 1}),
        gpu_ms=Measure(buckets={5: 1, 300: 3}),
        rss_delta_mib=Measure(1, 2, -6, -3),
    )
    steps = rank.steps.steady
    assert (steps.first, steps.last, steps.count, steps.slowest) == (0, 2, 3, 1)
    assert (steps.began, steps.ended, steps.slowest_ms) == (1000, 1003, 901)
    assert rank.throughput == {"": Throughput(3, {"n": 6})}
    assert rank.steps.series.levels() == {"GPU 0": [(2, 10)], "": [(2, 400)]}
    assert (rank.cuda["GPU 0"].reserved_mib, rank.cuda["GPU 0"].retries) == (90, 2)
    assert (report.job.ranks[0].cuda_peak_mib, report.job.ranks[0].rss_mib) == (70, 900)


def test_what_later_versions_add_to_rows_is_passed_over(tmp_path):
    grown = records()
    for data in grown:
        for row in data["regions"]:
            for cell in [*row[:2], *(measure for measure in row[2:] if len(measure) > 4)]:
                cell.append(7)
            row.append([7])
        for name in data.keys() & {"steps", "cuda", "gc", "read"}:
            data[name].append(7)
    assert summed(tmp_path / "later", grown)[0] == summed(tmp_path / "now", records())[0]


@pytest.mark.parametrize("data", [{}, {"span": [0, 0], "regions": [[[1]]]}, {"span": [0, "x"]}])
def test_a_malformed_point_costs_no_other(logdir, data):
    first, *rest = records()
    report, _ = summed(logdir, [first, data, *rest])
    assert report.job.steps.count == 3
    assert [note.endswith("is malformed.") for note in report.skipped] == [True]


def test_a_name_with_a_lone_surrogate_opens_in_every_view(logdir):
    name = os.fsdecode(b"caf\xe9")
    summed(logdir, records(), name)
    assert json.loads(gpumond("report", logdir, "--json"))["job"]["name"] == name
    for view in ("report",), ("report", "--html", "-"), ("export", "--csv", "-"):
        assert "caf\\udce9" in gpumond(*view, logdir)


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


def test_merging_the_series_changes_no_figure(eventful):
    report, account = build_report(Request([eventful]))
    finer, _ = build_report(Request([eventful]), for_charts=True)
    assert [f.title for f in report.findings] == [f.title for f in finer.findings]
    assert vars(report.job.steps) == pytest.approx(vars(finer.job.steps), rel=1e-9)
    assert "memory_leak" in [finding.kind for finding in report.findings]
    assert report.job.ranks[0].rss_mib > 7000
    assert account.lead.steps.steady.long_gc_ms == 6 * 700


def test_the_page_draws_each_spike_of_a_merged_series(eventful):
    lines = charts.figure(*build_report(Request([eventful])))["data"]
    for name in ("mean", "forward"):
        (times,) = [line["y"] for line in lines if line.get("name") == name]
        assert sum(ms > 8000 for ms in times if ms) == 4


def test_a_short_series_changes_no_total_no_finding_and_no_extreme(eventful, monkeypatch):
    def read(batches):
        monkeypatch.setattr(ranks, "BATCHES_KEPT", batches)
        report, account = build_report(Request([eventful]))
        figures = leaves(json.loads(report.to_json())["job"])
        totals = {k: v for k, v in figures if type(v) is float and "noise" not in str(k)}
        return totals, [finding.title for finding in report.findings], account.lead.steps

    (totals, titles, apart), (merged_totals, merged_titles, merged) = read(10**6), read(32)
    assert len(merged.series.batches(10**6)) <= 32 < 400 < len(apart.series.batches(10**6))
    assert (merged_totals, merged_titles) == (pytest.approx(totals, rel=1e-9), titles)
    assert (merged.steady.slowest, merged.spans) == (apart.steady.slowest, apart.spans)
    assert merged.steady.step.most_ms == apart.steady.step.most_ms > 8000

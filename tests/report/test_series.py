"""The series of a rank's steps and regions over time."""

import pytest

from gpumond.model.region_stats import Measure, RegionStats, Site
from gpumond.report.analyse.steps.series import BATCHES_KEPT, BatchTime, StepBatch, StepSeries
from gpumond.report.build import Request, build_report
from tests.report.simulation import running


@pytest.mark.parametrize("on_gpu", [True, False])
def test_a_step_that_doubles_halfway_shows_at_its_step_and_in_its_region(logdir, on_gpu):
    with running(logdir, on_gpu=on_gpu) as rank:
        for number in rank.timer.steps(range(600)):
            with rank.timer("forward"):
                rank.work(1100, 1000)
            with rank.timer("augment"):
                rank.wait(3300 if number >= 303 else 1100)
    batches = build_report(Request([logdir]))[1].lead.steps.series.batches()
    assert len(batches) <= BATCHES_KEPT
    assert [batch.first for batch in batches[1:]] == [batch.last + 1 for batch in batches[:-1]]
    changed = next(batch for batch in batches if batch.step_ms > 2500)
    assert changed.first <= 303 <= changed.last < changed.first + 4
    for batch in batches:
        if batch is not changed:
            augment_ms = 3300 if batch.first > 303 else 1100
            times = {site.path: time.host_ms / batch.count for site, time in batch.regions.items()}
            expected = {"forward": 1100, "augment": augment_ms, "step": 1100 + augment_ms}
            assert {path: times[path] for path in expected} == pytest.approx(expected, rel=0.06)
            assert batch.step_ms == pytest.approx(expected["step"], rel=0.06)


def test_a_series_stays_bounded_and_keeps_its_totals_and_extremes():
    series, site = StepSeries(), Site("forward", "region", "step", "step")
    for step in range(20_000):
        ms = 900 if step == 12_345 else 10
        batch = StepBatch(
            1, step, step, slowest=step, slowest_ms=ms, step=BatchTime(ms, ms, ms, ms)
        )
        series.add(batch, {site: RegionStats(1, host_ms=Measure(1, 1, ms, ms))})
        assert len(series.batches(at_most=10**9)) <= BATCHES_KEPT
    assert len(series.batches()) > BATCHES_KEPT / 2
    (whole,) = series.batches(at_most=1)
    assert (whole.first, whole.last, whole.count, whole.slowest) == (0, 19_999, 20_000, 12_345)
    assert whole.step == whole.regions[site] == BatchTime(200_890, 200_890, 10, 900)

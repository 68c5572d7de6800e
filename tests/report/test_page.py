"""The HTML page in a real browser."""

import pytest

from tests.report.browser import SHOWN, browser, drag_over, opened, shown_s  # noqa: F401
from tests.report.simulation import log_gpu, running, watch
from tests.report.test_commands import gpumond, nasty  # noqa: F401


@pytest.fixture
def browse(browser, tmp_path):  # noqa: F811
    """Opens the report offline."""
    with opened(browser, "file:", offline=True) as page:

        def browse():
            gpumond("report", "--html", "page.html")
            page.goto((tmp_path / "page.html").as_uri())
            page.wait_for_selector(".legend2text", state="attached")
            return page

        yield browse


def test_steps_and_hardware_zoom_on_one_axis_and_names_stay_text(nasty, browse):  # noqa: F811
    page = browse()
    assert page.inner_text("h1").startswith("GPU 0 is shared")
    assert SHOWN in page.inner_text(".finding")
    assert SHOWN.replace("/", "%2F") in page.locator(".legend2text").all_text_contents()
    assert page.locator("img").count() == 0
    axes = dict(page.evaluate("charts._fullData.map(line => [line.name, line.xaxis])"))
    assert axes["mean"] == axes["GPU 0"]

    whole_s = shown_s(page)
    drag_over(page, page, 0.5, 0.75)
    assert shown_s(page) == pytest.approx(whole_s / 4, rel=0.05)
    page.locator("[data-title='Go back']").dispatch_event("click")
    page.wait_for_function("charts.layout?.xaxis.autorange")
    assert shown_s(page) == pytest.approx(whole_s)


def test_one_samples_spike_is_drawn_in_a_long_log(logdir, browse):
    def sample(number):
        return {"utilization": 90, "memory_used/peak": 70_000 if number == 7777 else 10_000}

    log_gpu(logdir, 10_000, sample, interval_s=60)
    peaks = browse().evaluate("charts.data.find(line => line.name === 'GPU 0, peak').y")
    assert len(peaks) <= 2000
    assert peaks.count(70_000) == 1


def test_a_fourfold_jump_looks_like_one_and_is_marked_at_its_step(logdir, browse):
    with running(logdir) as rank:
        for number in rank.timer.steps(range(300)):
            rank.cnn_step(54 if number < 200 else 216, forward_ms=20_000 * (number == 0))
    watch(logdir, rank)
    page = browse()
    titles = ["Where the time went", "Findings", "Over time"]
    assert page.locator("h2").all_inner_texts()[:3] == titles
    assert "GPU Stand-in" in " ".join(page.inner_text(".facts").split())
    low, high = page.evaluate(
        "[54, 216].map(ms => { let y = charts._fullLayout.yaxis; return 1- y.d2p(ms)/y._length })"
    )
    assert high / low == pytest.approx(4, rel=0.01)
    assert 0.7 < high < 1

    drag_over(page, page, 0.5, 0.9)
    page.wait_for_function("charts.layout.xaxis2.ticktext.includes('220')")
    distance_px = page.evaluate("""() => {
        const { xaxis, xaxis2 } = charts._fullLayout;
        const mark = charts.data.find((trace) => trace.name === "1 slowdown");
        return xaxis.d2p(mark.x[0]) - xaxis.d2p(xaxis2.tickvals[xaxis2.ticktext.indexOf("200")]);
    }""")
    assert abs(distance_px) < 40

"""The HTML page in a real browser."""

import shutil

import pytest

from tests.report.simulation import log_gpu, running
from tests.report.test_commands import NASTY, gpumond, nasty  # noqa: F401

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")

SHOWN = NASTY.replace("\x1b", "\\x1b")


@pytest.fixture
def browse(tmp_path):
    """Opens the report offline. The test fails if the page asks for anything, or has an error."""
    sync_api = pytest.importorskip("playwright.sync_api")
    troubles = []
    with sync_api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        page = browser.new_context(
            offline=True, viewport={"width": 1200, "height": 2400}
        ).new_page()
        page.set_default_timeout(60_000)
        page.on("pageerror", troubles.append)
        page.on("dialog", troubles.append)
        page.on("console", lambda message: message.type == "error" and troubles.append(message))
        page.on(
            "request", lambda request: request.url.startswith("file") or troubles.append(request)
        )

        def browse():
            gpumond("report", "--html", "page.html")
            page.goto((tmp_path / "page.html").as_uri())
            page.wait_for_selector(".legend2text", state="attached")
            return page

        yield browse
        browser.close()
    assert troubles == []


def test_steps_and_hardware_zoom_on_one_axis_and_names_stay_text(nasty, browse):  # noqa: F811
    page = browse()
    assert page.inner_text("h1").startswith("GPU 0 is shared")
    assert SHOWN in page.inner_text(".finding")
    assert SHOWN.replace("/", "%2F") in page.locator(".legend2text").all_text_contents()
    assert page.locator("img").count() == 0
    axes = dict(page.evaluate("charts._fullData.map(line => [line.name, line.xaxis])"))
    assert axes["mean"] == axes["GPU 0"]

    def shown_s():
        since, until = page.evaluate("charts._fullLayout.xaxis._rl")
        return (until - since) / 1e3

    whole_s, box = shown_s(), page.locator(".nsewdrag").first.bounding_box()
    page.mouse.move(box["x"] + box["width"] * 0.5, box["y"] + 50)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] * 0.75, box["y"] + 50, steps=5)
    page.mouse.up()
    page.wait_for_function("charts.layout.xaxis.autorange === false")
    assert shown_s() == pytest.approx(whole_s / 4, rel=0.05)


def test_one_samples_spike_is_drawn_in_a_long_log(logdir, browse):
    def sample(number):
        return {"utilization": 90, "memory_used/peak": 70_000 if number == 7777 else 10_000}

    log_gpu(logdir, 10_000, sample, interval_s=60)
    peaks = browse().evaluate("charts.data.find(line => line.name === 'GPU 0, peak').y")
    assert len(peaks) <= 2000
    assert peaks.count(70_000) == 1


def test_each_tick_of_a_logarithmic_axis_is_a_whole_figure(logdir, browse):
    """By itself, plotly writes 5 for both 50 and 500."""
    with running(logdir) as rank:
        for number in rank.timer.steps(range(100)):
            with rank.timer("forward"):
                rank.work(55 if number % 20 else 650)
    ticks = [float(text) for text in browse().locator(".ytick text").all_text_contents()]
    assert ticks == [50, 100, 200, 500]

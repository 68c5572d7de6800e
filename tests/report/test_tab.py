"""The tab, and the first screen, in a real browser against a real TensorBoard."""

import time

import pytest

from gpumond.model.health.heartbeats import Failure
from gpumond.model.locations import Location
from tests.report.browser import (  # noqa: F401
    SHOWN,
    browser,
    drag_over,
    opened,
    shown_s,
    tensorboard,
)
from tests.report.simulation import EPOCH, running, watch
from tests.report.test_commands import NASTY, train
from tests.report.test_hangs import fails, job  # noqa: F401

FIRST_SCREEN = [f"0_overview/{name}" for name in ("gpu_utilization", "memory_mib", "step_ms")]
PATH = '/code/"><img src=x onerror=alert(2)>/<b>train.py'


def tab_of(page, address):
    page.goto(f"{address}#gpumond")
    frame = page.wait_for_selector("iframe[src*=gpumond]").content_frame()
    frame.wait_for_selector(".legendtext", state="attached")
    return frame


def choose(frame, title, heading):
    (option,) = [each for each in frame.locator("option").all_inner_texts() if title in each]
    frame.select_option("select", label=option)
    frame.locator("h1 + p", has_text=heading).wait_for()
    frame.wait_for_selector(".outdated", state="detached")


def first_screen(page):
    """The tags of the first group of the tab that TensorBoard opens on."""
    page.get_by_text("Time Series").first.click()
    group = page.locator("metrics-card-groups .card-group").first
    group.locator("card-view").nth(2).wait_for()
    return [
        "".join(tag.split()) for tag in group.locator("tb-truncated-path.tag").all_inner_texts()
    ]


def test_with_the_fast_loader_under_a_prefix_names_stay_text(browser, job, logdir):  # noqa: F811
    job(1, fails(Failure("KeyError", NASTY, 100, location=Location(PATH, 3, NASTY))))
    with running(logdir, job=NASTY, began=EPOCH + 100) as rank:
        for _ in rank.timer.steps(rank.loader(60)):
            with rank.timer(NASTY):
                rank.work(10, 54)
    watch(logdir, rank, began=EPOCH + 100)
    flags = f"--logdir={logdir}", "--load_fast=true", "--path_prefix=/a/b"
    with tensorboard(logdir.parent, *flags) as address, opened(browser, address) as page:
        frame = tab_of(page, address)
        assert frame.inner_text("h1").startswith("Healthy")
        assert SHOWN in frame.inner_text("h1 + p")
        label = SHOWN.replace("/", "%2F")
        assert label in frame.inner_text(".time")
        assert label in frame.locator(".legend2text").all_text_contents()
        assert frame.locator("img").count() == 0

        choose(frame, "j (", "Job j, failed")
        assert SHOWN in frame.inner_text(".finding dl")
        assert frame.inner_text("cite") == f"{PATH.removeprefix('/code/')}:3, in {SHOWN}"
        assert frame.get_attribute("cite", "title") == PATH
        assert frame.locator("img").count() == 0

        choose(frame, "The GPUs", "1 GPU on node")
        assert "GPU 0" in frame.locator(".legendtext").all_text_contents()
        charts, tables = (
            frame.locator(each).first.bounding_box() for each in (".main-svg", ".table")
        )
        assert charts["y"] + charts["height"] < tables["y"]
        assert first_screen(page) == FIRST_SCREEN


def test_with_the_plain_loader_a_running_job_is_marked_and_followed(browser, logdir):  # noqa: F811
    def steps(count, gpu_ms=54):
        for _ in rank.timer.steps(range(count)):
            rank.cnn_step(gpu_ms)
        rank.item()
        rank.jump_s = time.time() - began - rank.now  # however long the test has taken
        with rank.timer("save"):
            rank.wait(1)
        rank.timer.flush()

    watch(logdir, train(logdir, job="old"))
    flags = f"--logdir={logdir}", "--load_fast=false"
    with (
        tensorboard(logdir.parent, *flags) as address,
        opened(browser, address, color_scheme="dark") as page,
    ):
        frame = tab_of(page, address)
        assert frame.evaluate("getComputedStyle(document.body).color") == "rgb(255, 255, 255)"
        with running(logdir, job="new", began=(began := time.time() - 20)) as rank:
            steps(100)
            frame.locator("h1 + p", has_text="Job new, running").wait_for()
            titles = frame.locator("option").all_inner_texts()
            assert ["running" in title for title in titles] == [False, True, False, False]
            frame.wait_for_function("charts.layout.uirevision === 'new'")
            drag_over(page, frame, 0.25, 0.5)
            zoomed_s = shown_s(frame)
            dots = frame.evaluate("charts.data[0].x.length")
            frame.evaluate("getSelection().selectAllChildren(document.querySelector('h1'))")
            steps(100, gpu_ms=216)
        frame.locator("[role=status]", has_text="Paused").wait_for()
        assert frame.evaluate("String(getSelection())").strip() == frame.inner_text("h1")
        frame.evaluate("getSelection().empty()")
        frame.locator("h1 + p", has_text="Job new, finished").wait_for()
        frame.wait_for_function(f"charts.data[0].x.length > {dots}")
        assert shown_s(frame) == pytest.approx(zoomed_s)
        assert frame.inner_text("[role=status]") == ""
        frame.evaluate("() => { charts.emit('plotly_doubleclick') }")
        frame.wait_for_function("charts.layout?.xaxis.autorange")
        assert frame.evaluate("charts.layout.yaxis.range[1]") > 216
        assert first_screen(page) == FIRST_SCREEN

"""A real Chromium, and a real TensorBoard on the loopback address."""

import contextlib
import re
import shutil
import subprocess
import sys

import pytest

from tests.report.test_commands import NASTY
from tests.support.daemons import CHECKOUT, environment
from tests.support.waiting import wait_until

SHOWN = NASTY.replace("\x1b", "\\x1b")


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("needs Chromium")
    with (
        pytest.importorskip("playwright.sync_api").sync_playwright() as playwright,
        contextlib.closing(playwright.chromium.launch(executable_path=chromium)) as browser,
    ):
        yield browser


@contextlib.contextmanager
def opened(browser, origin, **options):
    """The test fails if the page has an error, or asks for anything beyond `origin`."""
    troubles = []

    def refuse(route):
        troubles.append(route.request.url)
        route.abort()

    with browser.new_context(viewport={"width": 1200, "height": 2400}, **options) as context:
        page = context.new_page()
        page.set_default_timeout(60_000)
        page.on("pageerror", troubles.append)
        page.on("dialog", troubles.append)
        page.on("console", lambda message: message.type == "error" and troubles.append(message))
        page.route(lambda url: not url.startswith(origin), refuse)
        # TensorBoard itself asks for its fonts without --path_prefix.
        page.route("**/font-roboto/*", lambda route: route.fulfill(status=204))
        yield page
    assert not troubles, troubles


def shown_s(frame):
    since, until = frame.evaluate("charts._fullLayout.xaxis._rl")
    return (until - since) / 1e3


def drag_over(page, frame, start, end):
    box = frame.locator(".nsewdrag").first.bounding_box()
    page.mouse.move(box["x"] + box["width"] * start, box["y"] + 50)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] * end, box["y"] + 50, steps=5)
    page.mouse.up()
    frame.wait_for_function("charts.layout.xaxis.autorange === false")


@contextlib.contextmanager
def tensorboard(directory, *flags):
    """Gives its address. It has the checkout's entry point, whatever is installed."""
    table = "[project.entry-points.tensorboard_plugins]\n"
    entry = (CHECKOUT / "pyproject.toml").read_text().partition(table)[2].splitlines()[0]
    (info := directory / "site/gpumond-0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: gpumond\nVersion: 0\n")
    (info / "entry_points.txt").write_text("[tensorboard_plugins]\n" + entry.replace('"', ""))
    variables = environment()
    variables["PYTHONPATH"] = f"{info.parent}:{variables['PYTHONPATH']}"
    command = [sys.executable, "-m", "tensorboard.main", "--host=127.0.0.1", "--port=0", *flags]
    log = directory / "tensorboard.log"
    with log.open("w") as file, subprocess.Popen(command, env=variables, stderr=file) as process:
        try:
            yield wait_until(lambda: re.search(r"http://127.0.0.1:\d+/\S*", log.read_text()))[0]
        finally:
            process.terminate()
    assert "Traceback" not in log.read_text()

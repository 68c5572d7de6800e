"""A real TensorBoard server, with each of its loaders, while the daemon and a client write."""

import contextlib
import json
import re
import subprocess
import sys
import urllib.error
import urllib.parse
import urllib.request

import pytest

from tests.support.daemons import environment
from tests.support.waiting import wait_until

TRAINING = """
import itertools, time
from gpumond.client import timer
timer.configure(run="job")
for _ in timer.steps(itertools.count()):
    with timer("forward"):
        time.sleep(0.05)
"""


@contextlib.contextmanager
def running(*arguments, **options):
    with subprocess.Popen([sys.executable, *arguments], env=environment(), **options) as process:
        try:
            yield process
        finally:
            process.terminate()


class Board:
    def __init__(self, log):
        self._address = wait_until(lambda: re.search(r"http://127.0.0.1:\d+/", log.read_text()))[0]
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def get(self, path, **query):
        try:
            url = f"{self._address}data/{path}?{urllib.parse.urlencode(query)}"
            return json.load(self._opener.open(url))
        except urllib.error.HTTPError:
            return []

    def steps(self, run, tag):
        return [step for _, step, _ in self.get("plugin/scalars/scalars", run=run, tag=tag)]

    def wait_for_more(self, run, tag):
        seen = len(wait_until(lambda: self.steps(run, tag)))
        wait_until(lambda: len(self.steps(run, tag)) > seen)


@pytest.mark.parametrize("fast", ["true", "false"])
def test_it_serves_both_live_and_all_history_after_a_restart(driver, start, tmp_path, fast):
    driver.set(0, name=b"<b>H200</b> *x* | [a](b)")
    daemon = start()
    daemon.next_up()
    flags = ["--logdir=runs", "--host=127.0.0.1", "--port=0", "--reload_interval=1"]
    with (
        (tmp_path / "log").open("w") as log,
        running("-m", "tensorboard.main", *flags, f"--load_fast={fast}", stderr=log),
        running("-c", TRAINING),
    ):
        board = Board(tmp_path / "log")
        board.wait_for_more("gpu_1", "utilization")
        job = wait_until(lambda: [run for run in board.get("runs") if run.startswith("jobs/")])[0]
        board.wait_for_more(job, "host_ms/forward")

        daemon.kill()
        daemon = start()
        daemon.next_up(2)
        daemon.stop()
        written = [entry.step for entry in daemon.entries()]
        wait_until(lambda: board.steps("gpu_0", "health/up") == written)

        tags = board.get("plugin/scalars/tags")
        assert tags.keys() == {"gpu_0", "gpu_1", "host", job}
        assert "Power drawn. Unit: W" in tags["gpu_0"]["power/watts"]["description"]
        assert not [tag for run in tags.values() for tag in run if tag.startswith("gpumond/")]
        assert board.get("plugin/text/tags")["gpu_0"] == ["gpu"]
        card = board.get("plugin/text/text", run="gpu_0", tag="gpu")[0]["text"]
        assert "<table>" in card
        assert not re.search("<(b|em|a)[ >]", card)
        overview = board.get("plugin/custom_scalars/layout")["category"][0]
        (pattern,) = overview["chart"][0]["multiline"]["tag"]
        chart = board.get("plugin/custom_scalars/scalars", run="gpu_1", tag=pattern)
        assert list(chart["tag_to_events"]) == ["utilization"]

"""The plugin's side of the tab, without a browser."""

import json
import threading
from types import SimpleNamespace

import pytest
from werkzeug.test import Client
from werkzeug.wrappers import Response

from gpumond.logs.commands import log_command
from gpumond.logs.disk.source_files import digest_of
from gpumond.model.locations import Location
from gpumond.model.points import Ending
from gpumond.report.plugin import contents, entry
from gpumond.report.read.sources import Sources, sources_within
from tests.report.simulation import EPOCH, log_gpu
from tests.report.test_commands import train
from tests.support.daemons import run_python
from tests.support.waiting import wait_until


def plugin_on(logdir, spec=""):
    flags = SimpleNamespace(logdir_spec=spec)
    return entry.GpumondPlugin(SimpleNamespace(logdir=str(logdir), flags=flags))


def ask(plugin, route, **query):
    client = Client(plugin.get_plugin_apps()[route], Response)
    return json.loads(client.get(route, query_string=query).data)


def test_loading_it_imports_nothing_of_the_report():
    done = run_python(
        "import sys, gpumond.report.plugin.entry\n"
        "print(*(name for name in sys.modules if name.count('.') > 1 or '.' not in name))"
    )
    loaded = done.stdout.split()
    assert not {"plotly", "rich", "click", "psutil", "torch", "pynvml"} & set(loaded)
    ours = {name.removeprefix("gpumond.") for name in loaded if name.startswith("gpumond.")}
    light = {"model.errors", "model.samples", "model.version", "logs.layout"}
    assert ours == light | {"report.plugin", "report.plugin.entry"}


def test_it_is_hidden_until_there_are_logs_of_ours(logdir):
    plugin = plugin_on(logdir)
    assert not plugin.is_active()
    logdir.mkdir()
    (logdir / "events.out.tfevents.1750000000.node.1.0").write_bytes(b"theirs")
    assert not plugin.is_active()
    assert "no gpumond logs" in ask(plugin, "/choices")["error"]
    train(logdir / "deep/down")
    wait_until(plugin.is_active)
    assert "Skipped" not in ask(plugin, "/report")["html"]


def test_a_stalled_disk_does_not_hold_tensorboard_up(logdir, monkeypatch):
    train(logdir)
    walk, answers = entry.os.walk, threading.Event()
    monkeypatch.setattr(entry.os, "walk", lambda top: answers.wait() and walk(top))
    plugin = plugin_on(logdir)
    assert not plugin.is_active()
    answers.set()
    wait_until(plugin.is_active)


def test_the_directories_of_a_logdir_spec_are_joined(tmp_path):
    train(tmp_path / "a", job="first")
    train(tmp_path / "b", job="second", began=EPOCH + 100)
    plugin = plugin_on("", f"x:{tmp_path}/a,{tmp_path}/b,y:{tmp_path}/none")
    keys = [choice["key"] for choice in ask(plugin, "/choices")["choices"]]
    assert keys == ["latest", "job second", "job first"]


def test_without_a_job_it_shows_the_last_day_of_the_gpus(logdir):
    log_gpu(logdir, 72, lambda _: {"utilization": 50}, interval_s=3600)
    plugin = plugin_on(logdir)
    reports = [ask(plugin, "/report", choice=c["key"]) for c in ask(plugin, "/choices")["choices"]]
    assert [len(each["figure"]["data"][0]["x"]) for each in reports] == [24, 72]


def test_a_command_that_failed_before_any_step_is_what_it_opens_on(logdir):
    log_gpu(logdir, 5, lambda _: {})
    log_command(logdir / "jobs/train", Ending("status 1"), print)
    plugin = plugin_on(logdir)
    first = ask(plugin, "/choices")["choices"][0]["key"]
    assert "The command ended with status 1" in ask(plugin, "/report", choice=first)["html"]


def test_a_fault_becomes_a_message(logdir, monkeypatch):
    train(logdir)
    plugin = plugin_on(logdir)
    assert "no longer" in ask(plugin, "/report", choice="job ../other")["error"]
    monkeypatch.setattr(contents, "build_report", lambda *_, **__: 1 / 0)
    assert "ZeroDivisionError" in ask(plugin, "/report")["error"]


@pytest.mark.parametrize(("file", "is_quoted"), [("runs/a.py", 1), ("a.py", 0), ("runs/to.py", 0)])
def test_source_is_read_only_within_the_log_directory(logdir, tmp_path, file, is_quoted):
    logdir.mkdir()
    for folder in (logdir, tmp_path):
        (folder / "a.py").write_text("step()")
    (logdir / "to.py").symlink_to(tmp_path / "a.py")
    sources, line = Sources(), Location(str(tmp_path / file), 1, "main")
    sources.add(line.file, digest_of(b"step()"))
    with sources_within([logdir]):
        assert sources.quote(line) == ("step()" if is_quoted else None)
    assert sources.quote(line) == "step()"

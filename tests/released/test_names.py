"""The names that programs rely on. Add a line to names.txt for a new one, and take none away."""

import dataclasses
import inspect
import json
from pathlib import Path
from typing import get_args

import click
import pytest

import gpumond
from gpumond import client
from gpumond.cli import main
from gpumond.client import region, results, settings
from gpumond.client.aggregate.totals import Totals
from gpumond.client.profile import base as profiling
from gpumond.client.profile import benchmark as benchmarking
from gpumond.daemon import settings as daemon_settings
from gpumond.model import region_summary
from gpumond.model.alerts import ALERTS
from gpumond.model.health.job_status import JobStatus, RankStatus
from gpumond.model.metrics import catalogue, client_tags
from gpumond.model.metrics import prometheus as series
from gpumond.model.samples import Incident, Process
from gpumond.model.status import DaemonStatus, GpuStatus, ProcessIdentity, Status
from gpumond.report.findings.finding import FindingKind
from tests.support.daemons import run
from tests.support.documents import leaves
from tests.support.samples import GPU

HERE = Path(__file__).parent
VALUES = [
    results.Occurrence,
    region_summary.RegionSummary,
    region_summary.Times,
    region_summary.Amounts,
    benchmarking.Benchmark,
    benchmarking.Spread,
]


def commands():
    for name, command in main.commands.items():
        yield f"gpumond {name}"
        for option in (each for each in command.params if isinstance(each, click.Option)):
            yield from (f"gpumond {name} {flag}" for flag in option.opts + option.secondary_opts)
    yield from (f"setting {key}" for key in daemon_settings._KEYS)


def python():
    def calls(name, function):
        yield name
        for place, each in enumerate(inspect.signature(function).parameters.values()):
            if each.name != "self" and each.kind is not each.VAR_KEYWORD:
                how = "by name" if each.kind is each.KEYWORD_ONLY else f"at {place}"
                yield f"{name}({each.name}) {how}{', required' * (each.default is each.empty)}"

    for module in (gpumond, client):
        for name in module.__all__:
            value, name = getattr(module, name), f"{module.__name__}.{name}"
            yield from calls(name, value) if inspect.isfunction(value) else [name]
    for kind in (gpumond.GPUMonitor, client.Timer, region.Region, profiling.Profile):
        for name, member in vars(kind).items():
            is_constructor = name == "__init__" and kind is gpumond.GPUMonitor
            if not name.startswith("_") or name == "__call__" or is_constructor:
                name = f"{kind.__name__}.{name}"
                yield from calls(name, member) if callable(member) else [name]
    yield from (f"Timer option {name}" for name in settings.Options.__annotations__)
    yield from (f"Summary.{name}" for name in vars(results.Summary(Totals())) if name[0] != "_")
    yield from (f"{kind.__name__}.{f.name}" for kind in VALUES for f in dataclasses.fields(kind))


def figures():
    yield from (f"daemon tag {tag}" for tag in catalogue.METRICS)
    yield from (f"client tag {tag}" for tag in client_tags._MEANINGS)
    for table in ("GPU", "OTHER", "OWNER", "JOB", "DCGM"):
        yield from (f"{each.type} {each.name}" for each in getattr(series, f"{table}_SERIES"))
    yield from (f"alert {name}" for name in ALERTS)
    yield from (f"finding {kind}" for kind in get_args(FindingKind))


def files():
    """test_reports.py has the keys of the report."""

    def keys(title, text):
        for path, _ in leaves(json.loads(text)):
            yield f"{title} {'.'.join(key for key in path if isinstance(key, str))}"

    def columns(title, text):
        return (f"{title} column {n} {name}" for n, name in enumerate(text.split()[0].split(",")))

    incidents = [Incident("xid", 0, 0, "")]
    daemon = DaemonStatus(1, ProcessIdentity("", 1, 1), False, "", 1)
    gpu = GpuStatus(GPU, 0, {"TAG": 1}, {"TAG": ""}, {"NAME": ""}, [Process(1)], {"TAG": [1]})
    rank = RankStatus(0, 0, "", "", 1, "", 1, 1, 0, False)
    jobs = [JobStatus("", "", "", 0, "running", per_second={"NAME": 1}, ranks=[rank])]
    status = Status("", 0, "", daemon, [gpu], incidents, [""], incidents, jobs)
    yield from keys("status", status.to_public_json())
    logs = HERE / "format_1"
    yield from keys("compare", run("compare", logs, logs, "--json").stdout)
    yield from columns("export", run("export", logs, "--csv", "-").stdout)
    with client.Timer(logdir=None, memory="off") as timer, timer("PATH", device="cpu"):
        timer.count(NAME=1)
    for name in ("saved.json", "saved.csv"):
        timer.save(name)
    yield from keys("save", Path("saved.json").read_text())
    yield from columns("save", Path("saved.csv").read_text())


def present():
    return {*commands(), *python(), *figures(), *files()}


def test_every_name_is_still_there_and_every_new_one_is_listed():
    listed, found = set((HERE / "names.txt").read_text().splitlines()), present()
    assert not listed - found, "Programs rely on these."
    if new := sorted(found - listed):
        pytest.fail("Add these to names.txt, or make them private:\n" + "\n".join(new))

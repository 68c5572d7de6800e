"""Running programs that use the client, and reading back what they logged."""

import dataclasses
import os
import subprocess
import sys
import textwrap
from collections import defaultdict
from pathlib import Path

from gpumond.client import Timer
from gpumond.client.system import SYSTEM
from gpumond.logs.layout import event_files
from gpumond.logs.reader import find_runs, read_header, read_run
from gpumond.logs.records import job_records
from gpumond.model.points import Point
from gpumond.model.region_stats import RegionStats
from gpumond.startup.sitecustomize import FOLDER

ROOT = Path(__file__).parents[2]


def timer_on(**parts):
    """A Timer class whose system has these parts: a clock, a GPU or a limit of the test's own."""
    system = dataclasses.replace(SYSTEM, **{"runs_probes": "clock" not in parts} | parts)
    return type("Timer", (Timer,), {"_system": system})


def torchrun(ranks):
    """The `launcher` of so many ranks."""
    options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    return ["-m", "torch.distributed.run", *options]


def start_program(source, *, launcher=(), hooked=False, **variables):
    """Start `source` as train.py in the current directory; if `hooked`, as `gpumond run` would."""
    Path("train.py").write_text(textwrap.dedent(source))
    path = os.pathsep.join(
        filter(None, [hooked and FOLDER, str(ROOT), os.environ.get("PYTHONPATH")])
    )
    return subprocess.Popen(
        [sys.executable, *launcher, "train.py"],
        env={**os.environ, "PYTHONPATH": path, "OMP_NUM_THREADS": "1", **variables},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def run_program(source, *, status=0, timeout_s=200, **options):
    """Its stdout and stderr."""
    with start_program(source, **options) as process:
        try:
            out, err = process.communicate(timeout=timeout_s)
        finally:
            process.kill()
    assert process.returncode == status, err
    return out, err


def runs(logdir):
    """Each run's directory, by its name."""
    return {run.name: run for run in find_runs(logdir)}


def only_run(logdir):
    (run,) = find_runs(logdir)
    return run


def header_of(run):
    return read_header(event_files(run)[-1])


def logged(run, kind=Point):
    values = (value for entry in read_run(run) for value in job_records.decode(entry))
    return [value for value in values if isinstance(value, kind)]


def totals(run):
    """Each PATH's statistics, merged over all the points of a run."""
    merged = defaultdict(RegionStats)
    for point in logged(run):
        for site, stats in point.regions.items():
            merged[site.path].merge(stats)
    return dict(merged)


def calls(run):
    return {path: stats.calls for path, stats in totals(run).items()}


def counts(timed):
    return {path: region.count for path, region in timed.summary().items()}


def repeat(timer, label, times=1):
    for _ in range(times):
        with timer(label) as region:
            pass
    return region


def spent_ms(timed):
    """Host time by PATH, where there was any."""
    times = {path: region.host_ms for path, region in timed.summary().items()}
    return {path: round(ms.total) for path, ms in times.items() if ms and round(ms.total)}


def step_numbers(timed):
    return [each.step for each in timed.history() if each.path == "step"]

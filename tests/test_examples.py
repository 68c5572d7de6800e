"""The examples run, for a few steps on the CPU. scripts/scorecard judges their reports."""

import json

from tests.support.daemons import CHECKOUT, run, run_python

EXAMPLES = CHECKOUT / "examples"

# One process, since importing torch takes longer than they do.
DRIVER = """
import os, runpy, sys
from gpumond.client import instrument, timer
instrument()
sys.path.insert(0, {folder!r})
for name in {names!r}:
    timer.configure(run=name)
    sys.argv = [name, "--steps=3"] + ["--fixed"] * (name in ("recompile", "settings"))
    runpy.run_path(os.path.join({folder!r}, name + ".py"), run_name="__main__")
"""


def test_each_example_logs_a_job():
    names = sorted({path.stem for path in EXAMPLES.glob("*.py")} - {"models", "workload", "ranks"})
    source = DRIVER.format(folder=str(EXAMPLES), names=names)
    done = run_python(source, env={"CUDA_VISIBLE_DEVICES": ""})
    assert done.returncode == 0, done.stderr
    report = json.loads(run("report", "--json").stdout)
    assert sorted(job["name"] for job in [report["job"], *report["other_jobs"]]) == names

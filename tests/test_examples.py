"""The examples run, for a few steps on the CPU. scripts/scorecard judges their reports."""

import json

from tests.support.daemons import CHECKOUT, run, run_python

EXAMPLES = CHECKOUT / "examples"

# One process, since importing torch takes longer than they do.
DRIVER = """
import pathlib, sys
from gpumond.client import instrument, timer
instrument()
sys.path.insert(0, {folder!r})
for name in {names!r}:
    timer.configure(run=name)
    sys.argv = [name, "--steps=3"] + ["--fixed"] * (name == "settings")
    path, scope = pathlib.Path({folder!r}, name + ".py"), dict(__name__="__main__")
    exec(compile(path.read_text(), path, "exec"), scope)
    scope.clear()  # a loader that is left to the collector holds some thread up for 5 s
"""


def test_each_example_logs_a_job():
    names = sorted({path.stem for path in EXAMPLES.glob("*.py")} - {"models", "workload", "ranks"})
    source = DRIVER.format(folder=str(EXAMPLES), names=names)
    done = run_python(source, env={"CUDA_VISIBLE_DEVICES": ""})
    assert done.returncode == 0, done.stderr
    report = json.loads(run("report", "--json").stdout)
    assert sorted(job["name"] for job in [report["job"], *report["other_jobs"]]) == names

"""Runs the examples under `gpumond run`, and holds each report against what was planted.

Hardware faults meet the stand-in driver, and ranks run on the CPU with gloo. The rest needs a GPU
that nothing else uses, and torchvision. Without one, the cases that make sense on a CPU run there.
Exits 1 if any case fails.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT))

from cases import CASES, Case  # noqa: E402

from tests.standins.driver import Driver, build_library  # noqa: E402

GPUMOND = (sys.executable, "-m", "gpumond")
TOLERANCE = 0.2
TERMINATED = "signal 15 (Terminated)"  # how `plant` ends a run

Report = dict[str, Any]


def run(case: Case, logdir: Path, *flags: str) -> Report:
    script, *arguments = case.command.split()
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={case.ranks}"]
    command = [sys.executable, *launcher * (case.ranks > 1), ROOT / "examples" / script]
    environ, driver = dict(os.environ), None
    logdir.mkdir(parents=True)
    if case.plant:
        driver = Driver(logdir / "driver", build_library(logdir), gpus=1)
        environ |= driver.environment | {"CUDA_VISIBLE_DEVICES": "0"}
    if case.plant or case.ranks > 1:
        command = ["env", "CUDA_VISIBLE_DEVICES=", *command]
        environ |= {} if case.plant else {"CUDA_VISIBLE_DEVICES": ""}
    with (logdir / "output").open("w") as output:
        command = [*GPUMOND, "run", "--logdir", logdir, "--", *command, *arguments, *flags]
        with subprocess.Popen(command, env=environ, stdout=output, stderr=output) as process:
            if driver:
                plant(case, driver, process, logdir)
    done = subprocess.run([*GPUMOND, "report", logdir, "--json"], capture_output=True)
    if done.returncode or not (report := json.loads(done.stdout))["job"]:
        sys.exit(f"{case.command} logged no job:\n{(logdir / 'output').read_text()}")
    return dict(report)


def plant(case: Case, driver: Driver, wrapper: "subprocess.Popen[bytes]", logdir: Path) -> None:
    """Puts the training process on the stand-in's card, then the fault, and ends the run."""
    assert case.plant
    while wrapper.poll() is None and not any(logdir.glob("**/rank0-*")):
        time.sleep(0.1)
    children = psutil.Process(wrapper.pid).children()
    pid = next(child.pid for child in children if "healthy.py" in " ".join(child.cmdline()))
    driver.set_processes(0, (pid, 900, 50))
    time.sleep(6)  # until the daemon has listed it
    case.plant(driver)
    time.sleep(12)
    wrapper.terminate()


def complaints(case: Case, report: Report, saved_ms: float | None) -> Iterator[str]:
    top = next(iter(report["findings"]), {})
    ending = TERMINATED if case.plant else None
    if report["job"]["error"] != ending and "crash" not in case.command:
        yield f"it ended with {report['job']['error'] or 'no error'}"
    if top.get("kind") != case.kind:
        yield f"expected {case.kind or 'no finding'}"
        return
    for name, expected in case.expected.items():
        found = (top | top["figures"])[name]
        is_near = name in top["figures"] and math.isclose(found, expected, rel_tol=TOLERANCE)
        if found != expected and not is_near:
            yield f"{name} is {found}, not {expected}"
    cost_ms = top["cost"]["ms_per_step"] if top else None
    if saved_ms is not None and not abs((cost_ms or math.inf) - saved_ms) <= TOLERANCE * saved_ms:
        yield "the cost is off"


def score(name: str, case: Case, scratch: Path) -> bool:
    report, saved_ms, cost = run(case, scratch / name), None, ""
    if case.saves_time:
        fixed = run(case, scratch / f"{name}, fixed", "--fixed")
        saved_ms = report["job"]["steps"]["mean_ms"] - fixed["job"]["steps"]["mean_ms"]
        costs = (finding["cost"]["ms_per_step"] for finding in report["findings"])
        cost = f"{next(costs, None) or math.nan:.1f} / {saved_ms:.1f}"
    found = ", ".join(finding["kind"] for finding in report["findings"]) or "none"
    wrong = "; ".join(complaints(case, report, saved_ms))
    where = "GPU" if report["gpus"] else "CPU"
    if case.plant:
        where = "stand-in"
    print(f"| {name} | {where} | {found} | {cost} | {wrong or 'right'} |", flush=True)
    return not wrong


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES), metavar="CASE")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="leave the logs in this directory")
    options = parser.parse_args()
    probe = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    has_gpu = subprocess.call([sys.executable, "-c", probe]) == 0
    names = [name for name in options.only if has_gpu or not CASES[name].needs_gpu]
    print("| Case | On | Findings | Cost / saved, ms a step | Result |\n|" + " --- |" * 5)
    with tempfile.TemporaryDirectory() as scratch:
        right = [score(name, CASES[name], options.keep or Path(scratch)) for name in names]
    left_out = ", ".join(name for name in options.only if name not in names)
    print(f"\n{sum(right)} of {len(right)} right.", f"Needing a GPU: {left_out}." * bool(left_out))
    sys.exit(not all(right))


if __name__ == "__main__":
    main()

"""Runs the examples under `gpumond run`, and holds each report against what was planted.

Hardware faults meet the stand-in driver, and ranks run on the CPU with gloo. The rest needs a GPU
that nothing else uses, and torchvision. Without one, the cases that make sense on a CPU run there.
Exits 1 if any case fails.
"""

import argparse
import json
import linecache
import math
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT))

from cases import CASES, Case  # noqa: E402

from tests.standins.driver import Driver, build_library  # noqa: E402

GPUMOND = (sys.executable, "-m", "gpumond")
TOLERANCE = 0.2
WAITING_RUNS = 3
TERMINATED = "signal 15 (Terminated)"  # how `plant` ends a run

Report = dict[str, Any]


def directory_of(case: Case, name: str, scratch: Path) -> Path:
    """Cases with the same command share its run."""
    words = [case.command, *case.variables, *[name] * bool(case.plant)]
    return scratch / re.sub(r"\W+", "-", " ".join(words))


def mended(case: Case) -> Case | None:
    if case.mended is None:
        return None
    command = f"{case.command} {case.mended}" if case.mended.startswith("-") else case.mended
    return Case(command, None, ranks=case.ranks)


def run(case: Case, logdir: Path) -> None:
    script, *arguments = case.command.split()
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={case.ranks}"]
    if case.ranks == 1:
        launcher = [str(Path(__file__).with_name("turn.py")), str(logdir.parent)]
    command = [sys.executable, *launcher, ROOT / "examples" / script]
    environ, driver = os.environ | case.variables, None
    logdir.mkdir(parents=True)
    if case.plant:
        driver = Driver(logdir / "driver", build_library(logdir), gpus=1)
        environ |= driver.environment | {"CUDA_VISIBLE_DEVICES": "0"}
    if case.plant or case.ranks > 1:
        command = ["env", "CUDA_VISIBLE_DEVICES=", *command]
        environ |= {} if case.plant else {"CUDA_VISIBLE_DEVICES": ""}
    with (logdir / "output").open("w") as output:
        command = [*GPUMOND, "run", "--logdir", logdir, "--", *command, *arguments]
        with subprocess.Popen(command, env=environ, stdout=output, stderr=output) as process:
            if driver:
                plant(case, driver, process, logdir)


def report_of(logdir: Path) -> Report:
    done = subprocess.run([*GPUMOND, "report", logdir, "--json"], capture_output=True)
    if done.returncode or not (report := json.loads(done.stdout))["job"]:
        raise LookupError(f"no job was logged: {(logdir / 'output').read_text()[-300:]!r}")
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


def line_at(location: dict[str, Any] | None) -> str:
    if location is None:
        return ""
    file = ROOT / "examples" / Path(location["file"]).name
    return linecache.getline(str(file), location["line"]).strip()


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
    if case.line and not line_at(top["location"]).endswith(case.line):
        yield f"it names {line_at(top['location']) or 'no line'}"
    if saved_ms is not None and not is_true_cost(top["cost"], saved_ms):
        yield "the cost is off"


def is_bound(cost: dict[str, Any]) -> bool:
    return bool(cost["text"].startswith("at least"))


def is_true_cost(cost: dict[str, Any], saved_ms: float) -> bool:
    """One that is given as a lower bound may be lower."""
    excess_ms = (cost["ms_per_step"] or math.inf) - saved_ms
    return bool((excess_ms if is_bound(cost) else abs(excess_ms)) <= TOLERANCE * saved_ms)


def score(name: str, case: Case, scratch: Path) -> bool:
    saved_ms, cost = None, ""
    try:
        report = report_of(directory_of(case, name, scratch))
        if without := mended(case):
            steps = report_of(directory_of(without, name, scratch))["job"]["steps"]
            saved_ms = report["job"]["steps"]["mean_ms"] - steps["mean_ms"]
            for top in (finding["cost"] for finding in report["findings"][:1]):
                cost = "at least " * is_bound(top) + f"{top['ms_per_step'] or math.nan:.1f}"
            cost += f" / {saved_ms:.1f}"
    except LookupError as error:
        print(f"| {name} | | | | {error} |", flush=True)
        return False
    kinds = (" ".join(filter(None, (f["kind"], f["cause"]))) for f in report["findings"])
    wrong = "; ".join(complaints(case, report, saved_ms))
    where = "GPU" if report["gpus"] else "CPU"
    if case.plant:
        where = "stand-in"
    row = name, where, ", ".join(kinds) or "none", cost, wrong or "right"
    print(f"| {' | '.join(row)} |", flush=True)
    return not wrong


def run_all(names: list[str], scratch: Path, *, has_gpu: bool) -> None:
    """Those that are there already are not run again."""
    runs = {
        directory_of(case, name, scratch): case
        for name in names
        for case in filter(None, (CASES[name], mended(CASES[name])))
    }
    runs = {logdir: case for logdir, case in runs.items() if not logdir.exists()}
    in_turns = {d: c for d, c in runs.items() if has_gpu and c.ranks == 1 and not c.plant}
    with ThreadPoolExecutor(WAITING_RUNS) as pool:
        list(pool.map(run, in_turns.values(), in_turns))
    for logdir in [logdir for logdir in runs if logdir not in in_turns]:
        run(runs[logdir], logdir)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, metavar="CASE")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="for the logs; judges those in it")
    options = parser.parse_args()
    probe = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    has_gpu = subprocess.call([sys.executable, "-c", probe]) == 0
    with tempfile.TemporaryDirectory() as temporary:
        scratch, wanted = (options.keep or Path(temporary)).resolve(), options.only or list(CASES)
        kept = [name for name in wanted if directory_of(CASES[name], name, scratch).exists()]
        names = [name for name in wanted if has_gpu or name in kept or not CASES[name].needs_gpu]
        run_all(names, scratch, has_gpu=has_gpu)
        print("| Case | On | Findings | Cost / saved, ms a step | Result |\n|" + " --- |" * 5)
        right = [score(name, CASES[name], scratch) for name in names]
    left_out = ", ".join(name for name in wanted if name not in names)
    print(f"\n{sum(right)} of {len(right)} right.", f"Needing a GPU: {left_out}." * bool(left_out))
    sys.exit(not all(right))


if __name__ == "__main__":
    main()

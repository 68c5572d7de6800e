"""Checks captures of running jobs. It needs a GPU, and 90 s on 16 cores.

    python scripts/kernel_cases/live.py DIR [CASE]...

A case is a MODEL-FAULT-MODE of record.py, or one of the programs in live_jobs.py. They start side
by side, and take turns on the GPU.
"""

import fcntl
import gzip
import json
import os
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from check import is_marked

from gpumond.report.build import Request, build_report

GPUMOND = [sys.executable, "-m", "gpumond"]
JOBS = [sys.executable, str(Path(__file__).with_name("live_jobs.py"))]
CASES = [
    *("twenty-eager", "twenty-graph", "twenty-ddp", "leak", "full", "asked", "pace"),
    *("gpt-unaligned-eager", "gpt-mended-eager", "resnext50-memory_layout-eager"),
    *("gpt-fp32-graph", "gpt-unfused_attention-compile", "mlp-fp32-overhead"),
    *("gpt-unfused_attention-eager", "llama-mended-eager"),
]
OF_THIS_SCRIPT = ("outside_steps", "shared_gpu")
ROUNDS = 20


def start(directory, case, *flags, **options):
    """The report of `gpumond run` goes to CASE.txt."""
    command = [*GPUMOND, "run", "--logdir", directory / case, *flags, "--", *JOBS, directory, case]
    with open(directory / f"{case}.txt", "w") as told:
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=told, text=True, **options)


def finished(directory, case, *flags):
    """Its report, and what it printed."""
    job = start(directory, case, *flags)
    printed = job.communicate()[0]
    assert job.returncode == 0, f"status {job.returncode}; see {case}.txt"
    return build_report(Request([directory / case]))[0], printed.strip()


def pauses(report):
    each = [capture.pause_ms for capture in report.captures]
    return f"pause {statistics.median(each):.0f} ms" + f", at most {max(each):.0f}" * (
        len(each) > 1
    )


def kernel_fault(directory, case):
    """In runs so short, compiling and the other cases' turns are findings of their own."""
    report, _ = finished(directory, case, "--capture")
    _, fault, mode = case.split("-")
    found = [finding for finding in report.findings if finding.kind not in OF_THIS_SCRIPT]
    told = [f"{each.cause or each.kind} at {each.location}, {each.cost.text}" for each in found]
    told = "; ".join([*told, f"step {report.job.steps.mean_ms:.1f} ms", pauses(report)])
    if fault == "mended" or not found:
        return fault == "mended" and not found, told
    word = {"eager": fault, "graph": "graph"}.get(mode, "compiled")
    is_library = case.startswith("resnext50")
    return found[0].cause == fault and (is_library or is_marked(found[0].location, word)), told


def memory(directory, case):
    report, _ = finished(directory, case, "--capture")
    kind = {"leak": "memory_leak", "full": "memory_pressure"}[case]
    finding = next(each for each in report.findings if each.kind == kind)
    return is_marked(finding.location, case), f"{finding.evidence[-1]} {pauses(report)}"


def kernels_in(trace):
    with gzip.open(trace) as file:
        return sum(event.get("cat") == "kernel" for event in json.load(file)["traceEvents"])


def twenty(directory, case):
    """The program's own profiler follows at once, for as many steps."""
    report, own = finished(directory, case)
    counts = [kernels_in(capture.trace) for capture in report.captures]
    kinds = {finding.kind for finding in report.findings} & {"stall", "slowdown", "hang"}
    told = f"kernels in {len(counts)} captures: {sorted(set(counts))}, in its own profile: {own}"
    is_whole = len(counts) == 20 and set(counts) == {int(own)}
    return is_whole and not kinds, f"{told}; {pauses(report)}; {sorted(kinds)}"


def asked(directory, case):
    job = start(directory, case, stdin=subprocess.PIPE)
    job.stdout.readline()
    began = time.monotonic()
    command = [*GPUMOND, "capture", "--logdir", directory / case]
    answer = subprocess.run(command, capture_output=True, text=True)
    waited_s = time.monotonic() - began
    job.communicate()
    (directory / "answer.txt").write_text(answer.stderr + answer.stdout)
    return "Inside the GPU's time" in answer.stdout, f"answered in {waited_s:.1f} s"


def pace(directory, case):
    """Three loops take turns on the same cores. One is not captured, and one keeps CUPTI."""
    variables = {"control": {}, "captured": {}, "without teardown": {"TEARDOWN_CUPTI": "0"}}
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[-2:]))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    command = ["taskset", "-c", cores, *JOBS, directory, case]
    loops = {
        n: subprocess.Popen(command, env=os.environ | v, **pipes) for n, v in variables.items()
    }

    def step_ms(name, word="run"):
        print(word, file=loops[name].stdin)
        return float(loops[name].stdout.readline())

    def over_control():
        rounds = [{name: step_ms(name) for name in loops} for _ in range(ROUNDS)]
        ratios = {n: statistics.median(each[n] / each["control"] for each in rounds) for n in loops}
        return ratios, statistics.median(each["control"] for each in rounds)

    for name in loops:
        step_ms(name)
    with open(directory / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        before, control_ms = over_control()
        step_ms("captured", "capture")
        step_ms("without teardown", "capture")
        while len(list(directory.glob("pace/jobs/*/*/capture-*.json.gz"))) < 2:
            time.sleep(0.1)
        after, _ = over_control()
    for loop in loops.values():
        loop.communicate()
    changes = {name: after[name] / before[name] - 1 for name in list(loops)[1:]}
    told = ", ".join(f"{name} {change:+.1%}" for name, change in changes.items())
    return abs(changes["captured"]) < 0.02, f"a step of {control_ms:.2f} ms: {told}"


def judge(directory, case):
    checks = {"twenty": twenty, "leak": memory, "full": memory, "asked": asked, "pace": pace}
    try:
        passed, text = checks.get(case.split("-")[0], kernel_fault)(directory, case)
    except Exception as error:  # noqa: BLE001 - the other cases go on
        passed, text = False, repr(error)
    print(f"{'ok  ' if passed else 'MISS'} {case:30} {text}", flush=True)
    return passed


if __name__ == "__main__":
    out, cases = Path(sys.argv[1]).absolute(), sys.argv[2:] or CASES
    out.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(len(cases)) as pool:
        passed = list(pool.map(lambda case: case == "full" or judge(out, case), cases))
    if "full" in cases:  # it leaves no memory for the others
        passed.append(judge(out, "full"))
    sys.exit(not all(passed))

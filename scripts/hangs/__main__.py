"""Plants faults in four gloo ranks under `gpumond run`, and holds each report against its fault.

It also checks what `run --stop-on-hang` says, its exit status, and that it leaves no process.
It needs no GPU. Exits 1 if anything is wrong, or comes later than `hang_after` plus 10 s.
"""

import argparse
import contextlib
import os
import re
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from gpumond.model.errors import GpumondError
from gpumond.report.build import Request, build_report
from gpumond.report.findings.finding import Finding

TRAIN = Path(__file__).with_name("train.py")
RUN = (sys.executable, "-m", "gpumond", "run", "--stop-on-hang")
RANK, GRACE_S, GIVE_UP_S = 2, 10.0, 240.0
STATUSES = {"hang": 124, "crash": 1, None: 0}

# The first finding's kind and cause. A comment in train.py marks its line, where it has one.
FAULTS = {
    "sleep": ("hang", "stuck_loader"),
    "deadlock": ("hang", "stuck_loader"),
    "barrier": ("hang", "collective_mismatch"),
    "leave": ("hang", "left_loop"),
    "exit": ("crash", "left_loop"),
    "exception": ("crash", "exception"),
    "worker-exception": ("crash", "worker_exception"),
    "kill": ("crash", "signal"),
    "stop": ("hang", "silent_rank"),
    "gil": ("hang", "silent_rank"),
    "start": ("hang", "before_first_step"),
    "long-eval": None,
    "suspended": None,
}


@contextlib.contextmanager
def launched(fault: str, folder: Path, hang_after_s: float) -> Iterator[psutil.Popen]:
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [sys.executable, *torchrun, "--nproc-per-node=4", TRAIN]
    variables = {"FAULT": fault, "GPUMOND_HANG_AFTER": str(hang_after_s)}
    variables |= {"PAUSE_S": str(3 * hang_after_s), "CUDA_VISIBLE_DEVICES": ""}
    with (folder / "output").open("w") as output:
        run = psutil.Popen(
            [*RUN, "--logdir", folder / "runs", "--", *command],
            env=os.environ | variables,
            stdout=output,
            stderr=output,
        )
    try:
        yield run
    finally:
        signal_all(run, signal.SIGKILL)
        run.wait()


def signal_all(run: psutil.Popen, number: int) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in [run, *run.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)


def first_alarm(folder: Path) -> Finding | None:
    with contextlib.suppress(GpumondError):  # nothing is logged yet
        findings = build_report(Request([folder / "runs"]))[0].findings
        if any(finding.kind in ("hang", "crash") for finding in findings):
            return findings[0]
    return None


def fault_time(folder: Path) -> float | None:
    found = re.search(r"at the fault (\d+\.\d+)", (folder / "output").read_text())
    return found and float(found[1])


@dataclass
class Outcome:
    """Times are seconds after the fault."""

    finding: Finding | None = None  # the first alarm of a report
    found_s: float | None = None
    message: str | None = None  # of `run`
    said_s: float | None = None
    status: int | None = None
    survivors: int = 0
    last_finding: Finding | None = None  # once `run` has ended


def since_fault_s(folder: Path) -> float | None:
    at = fault_time(folder)
    return at and time.time() - at


def watch(fault: str, folder: Path, hang_after_s: float) -> Outcome:
    outcome, family = Outcome(), set()
    with launched(fault, folder, hang_after_s) as run:
        deadline, is_to_suspend = time.monotonic() + GIVE_UP_S, fault == "suspended"
        while run.poll() is None and time.monotonic() < deadline:
            family.update(run.children(recursive=True))
            if is_to_suspend and fault_time(folder):
                is_to_suspend = False
                signal_all(run, signal.SIGSTOP)
                time.sleep(3 * hang_after_s)
                outcome.finding = first_alarm(folder)
                signal_all(run, signal.SIGCONT)
            # While ranks are still dying, the first to fail may have yet to be logged.
            if not outcome.finding and (found := first_alarm(folder)) and found.kind == "hang":
                outcome.finding, outcome.found_s = found, since_fault_s(folder)
            said = re.search("gpumond: The job (?:may )?hang.*", (folder / "output").read_text())
            if said and not outcome.message:
                outcome.message, outcome.said_s = said[0], since_fault_s(folder)
            time.sleep(0.5)
        outcome.status, outcome.last_finding = run.poll(), first_alarm(folder)
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    outcome.survivors += 1
                    process.kill()
    if not outcome.finding and outcome.last_finding:
        outcome.finding, outcome.found_s = outcome.last_finding, since_fault_s(folder)
    return outcome


def complaints_about_run(fault: str, outcome: Outcome, hang_after_s: float) -> Iterator[str]:
    kind, last = FAULTS[fault] and FAULTS[fault][0], outcome.last_finding
    if outcome.status != STATUSES[kind]:
        yield f"expected status {STATUSES[kind]}"
    if kind != "hang":
        if outcome.message:
            yield f"run said {outcome.message!r}"
        return
    if f"The job hangs. Rank {RANK} " not in (outcome.message or ""):
        yield f"run said {outcome.message!r}"
    if (outcome.said_s or 0.0) > hang_after_s + GRACE_S:
        yield "run said it too late"
    if outcome.survivors:
        yield f"run left {outcome.survivors} processes"
    if (last and (last.kind, last.rank)) != ("hang", RANK):
        yield f"the last report says {last and last.title!r}"


def seconds(value: float | None) -> str:
    return f"{value:.1f}" if value else ""


def complaints(fault: str, finding: Finding | None, late_s: float) -> Iterator[str]:
    if (finding and (finding.kind, finding.cause)) != FAULTS[fault]:
        yield f"expected {FAULTS[fault] or 'no alarm'}"
    elif finding:
        lines = enumerate(TRAIN.read_text().splitlines(), 1)
        line = next((number for number, text in lines if text.endswith(f"# {fault}")), None)
        if finding.rank != RANK:
            yield f"it names rank {finding.rank}"
        if (finding.location and finding.location.line) != line:
            yield f"expected line {line}"
        if late_s > GRACE_S:
            yield "too late"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=FAULTS, default=list(FAULTS), metavar="FAULT")
    parser.add_argument("--hang-after", type=float, default=10.0, metavar="SECONDS")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="leave the logs in this directory")
    options, wrong = parser.parse_args(), 0
    print("| Fault | First finding | After, s | Said by run, s | Status | Result |")
    print("|" + " --- |" * 6)
    with tempfile.TemporaryDirectory() as scratch:
        for fault in options.only:
            (folder := (options.keep or Path(scratch)) / fault).mkdir(parents=True)
            outcome = watch(fault, folder, options.hang_after)
            late_s = (outcome.found_s or 0.0) - options.hang_after
            found = [*complaints(fault, outcome.finding, late_s)]
            found += complaints_about_run(fault, outcome, options.hang_after)
            title = outcome.finding.title if outcome.finding else "none"
            cells = [fault, title, seconds(outcome.found_s), seconds(outcome.said_s)]
            cells += [str(outcome.status), "; ".join(found) or "right"]
            print(f"| {' | '.join(cells)} |", flush=True)
            wrong += bool(found)
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main()

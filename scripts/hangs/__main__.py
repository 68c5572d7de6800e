"""Plants faults in four gloo ranks under `gpumond run`, and holds each report against its fault.

It needs no GPU. Exits 1 if any report is wrong, or comes later than `hang_after` plus 10 s.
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
from pathlib import Path

import psutil

from gpumond.model.errors import GpumondError
from gpumond.report.build import Request, build_report
from gpumond.report.findings.finding import Finding

TRAIN = Path(__file__).with_name("train.py")
RANK, GRACE_S, GIVE_UP_S = 2, 10.0, 240.0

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
            [sys.executable, "-m", "gpumond", "run", "--logdir", folder / "runs", "--", *command],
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


def watch(fault: str, folder: Path, hang_after_s: float) -> tuple[Finding | None, float | None]:
    """The first alarm that a report gives, and how long after the fault."""
    with launched(fault, folder, hang_after_s) as run:
        deadline, is_to_suspend = time.monotonic() + GIVE_UP_S, fault == "suspended"
        while True:
            is_over = run.poll() is not None or time.monotonic() > deadline
            if is_to_suspend and fault_time(folder):
                is_to_suspend = False
                signal_all(run, signal.SIGSTOP)
                time.sleep(3 * hang_after_s)
                if finding := first_alarm(folder):
                    return finding, None
                signal_all(run, signal.SIGCONT)
            finding = first_alarm(folder)
            # While ranks are still dying, the first to fail may have yet to be logged.
            if is_over or (finding and finding.kind == "hang"):
                since = fault_time(folder)
                return finding, since and finding and time.time() - since
            time.sleep(0.5)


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
    print("| Fault | First finding | After, s | Result |\n|" + " --- |" * 4)
    with tempfile.TemporaryDirectory() as scratch:
        for fault in options.only:
            (folder := (options.keep or Path(scratch)) / fault).mkdir(parents=True)
            finding, after_s = watch(fault, folder, options.hang_after)
            found = "; ".join(complaints(fault, finding, (after_s or 0.0) - options.hang_after))
            title, after = finding.title if finding else "none", f"{after_s:.1f}" if after_s else ""
            print(f"| {fault} | {title} | {after} | {found or 'right'} |", flush=True)
            wrong += bool(found)
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main()

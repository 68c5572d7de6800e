"""A month of samples from 8 stand-in GPUs, two in MIG mode, on a fast clock with random faults.

Exits 1 unless memory, descriptors and threads stay flat, and every sample that was taken is read
back or was counted as dropped. It needs a C compiler, and about 7 GB in the temporary directory.
"""

import argparse
import contextlib
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

sys.path.append(str(Path(__file__).parents[2]))

from faults import LAYOUTS, MIG_CARDS, faults

from gpumond.daemon.state import read_status
from gpumond.logs.layout import event_files
from gpumond.logs.reader import find_runs, read_header, read_run
from tests.standins.driver import Driver, build_library

GPUS = 8
RECOVERY_LIMIT_S = 400.0  # beyond the daemon's longest back-off
ALLOWED_GROWTH = {"MiB": 8, "descriptors": 2, "threads": 2}


class Soak:
    def __init__(self, scratch: Path, interval_s: float) -> None:
        self.driver = Driver(scratch / "driver", build_library(scratch), GPUS)
        for index in MIG_CARDS:
            self.driver.set_instances(index, LAYOUTS[0])
        self.logdir = scratch / "logs/runs"
        self.counts_path = scratch / "counts.json"
        self.usage: list[dict[str, float]] = []
        subject = Path(__file__).with_name("subject.py")
        with (scratch / "messages").open("w") as messages:
            self.daemon = subprocess.Popen(
                [sys.executable, subject, self.logdir, self.counts_path, str(interval_s)],
                env=os.environ | self.driver.environment | self.driver.faulty_machine,
                stdout=messages,
            )

    def taken(self) -> int:
        """The samples of the GPU that has had the fewest."""
        with contextlib.suppress(FileNotFoundError):
            taken = json.loads(self.counts_path.read_text())["taken"]
            return min(taken.get(f"gpu_{index}", 0) for index in range(GPUS))
        return 0

    def wait(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + RECOVERY_LIMIT_S
        while not condition():
            if self.daemon.poll() is not None or time.monotonic() > deadline:
                sys.exit("FAILED: the daemon has died, or has not recovered")
            time.sleep(0.1)

    def settle(self) -> None:
        """Wait until it is wholly well again, and note what it and its helper use then."""
        process, before = psutil.Process(self.daemon.pid), self.taken()
        began = time.time() + self.driver.state.clock_offset_s + self.driver.state.slept_s
        instances = {each.uuid.decode() for each in self.driver.state.instances if each.card_uuid}

        def is_well() -> bool:
            status, _ = read_status(self.logdir) or (None, None)
            if not status or status.wall_time <= began or status.faults:
                return False
            watched = {gpu.gpu.uuid for gpu in status.gpus if gpu.gpu.instance and gpu.up}
            return (
                watched == instances and len(process.children()) == 1 and self.taken() > before + 50
            )

        self.wait(is_well)
        family = [process, *process.children()]
        self.usage.append(
            {
                "MiB": sum(member.memory_info().rss for member in family) / 2**20,
                "descriptors": sum(member.num_fds() for member in family),
                "threads": sum(member.num_threads() for member in family),
            }
        )


def growth_complaints(usage: list[dict[str, float]]) -> Iterator[str]:
    """Holds the last quarter against the second, since the first has not met every fault yet."""
    quarter = max(len(usage) // 4, 1)
    for name, allowed in ALLOWED_GROWTH.items():
        series = [entry[name] for entry in usage]
        early, late = map(statistics.median, (series[quarter : 2 * quarter], series[-quarter:]))
        print(f"{name}: {series[0]:.0f} at first, {early:.0f} early, {late:.0f} late")
        if late > early + allowed:
            yield f"{name} rose from {early:.0f} to {late:.0f}"


def account_complaints(logs: Path, counts: dict) -> Iterator[str]:
    read, last_steps, files = 0, {}, 0
    for run in sorted(find_runs(logs), key=lambda run: (run.parent.name == "runs", run)):
        files += len(event_files(run))
        header = read_header(event_files(run)[0])
        own_mib = 100 + header.gpu_instance if header.card_uuid else 1000 + (header.gpu_index or 0)
        for entry in read_run(run):
            read += 1
            if entry.step <= last_steps.get(run.name, -1):
                yield f"step {entry.step} of {run.name} does not rise"
            last_steps[run.name] = entry.step
            if entry.scalars.get("memory_used") not in (None, own_mib):
                yield f"{run.name} holds another device's figures"
    taken, dropped = sum(counts["taken"].values()), counts["dropped"]
    print(
        f"Samples: {taken} taken, {read} read back from {files} files, {dropped} counted as dropped"
    )
    if taken != read + dropped:
        yield f"{taken - read - dropped} samples are not accounted for"


def run(soak: Soak, arguments: argparse.Namespace) -> None:
    chance = random.Random(arguments.seed)
    kinds, deck, met = faults(soak.driver, soak.logdir, chance), [], Counter()
    soak.settle()
    for number in range(1, arguments.faults + 1):
        deck = deck or chance.sample(list(kinds), len(kinds))  # each comes before any comes again
        name = deck.pop()
        print(f"{soak.taken():>7} samples, {soak.usage[-1]['MiB']:.0f} MiB: {name}", flush=True)
        met[name] += 1
        kinds[name]()
        time.sleep(chance.uniform(0.2, arguments.longest_fault))
        soak.driver.heal()
        soak.settle()
        while (taken := soak.taken()) < arguments.samples * number / arguments.faults:
            soak.wait(lambda: soak.taken() > taken)
    print(f"Faults: {met.total()}, of {len(met)} kinds")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=518_400, help="for each GPU")
    parser.add_argument("--faults", type=int, default=51)
    parser.add_argument("--longest-fault", type=float, default=3.0, help="in real seconds")
    parser.add_argument("--interval", type=float, default=0.003, help="in real seconds")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        soak = Soak(Path(scratch), arguments.interval)
        try:
            run(soak, arguments)
        finally:
            soak.daemon.terminate()
            soak.daemon.wait()
        counts = json.loads(soak.counts_path.read_text())
        complaints = {
            *growth_complaints(soak.usage),
            *account_complaints(soak.logdir.parent, counts),
        }
    sys.exit("FAILED: " + "; ".join(sorted(complaints)[:10]) if complaints else 0)


if __name__ == "__main__":
    main()

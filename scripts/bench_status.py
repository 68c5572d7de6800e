"""Times `gpumond status` beside many finished jobs, and a daemon beside hostile job logs.

Run it as `python -m scripts.bench_status`. The GPUs are the tests' stand-ins.
"""

import argparse
import json
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

from gpumond.logs.live.scanner import JobScanner
from gpumond.model.points import Ending
from tests.standins.driver import Driver, build_library
from tests.support import bad_logs
from tests.support.daemons import DaemonProcess, run
from tests.support.jobs import MOVING, NO_SUCH_PID, STUCK, Rank

REPEATS, INTERVAL_S, DAY_S = 7, 0.25, 86_400


def log_finished_jobs(logdir: Path, jobs: int, ranks: int) -> None:
    for rank in range(ranks):
        finished = Rank(logdir, "old", rank, world_size=ranks, pid=NO_SUCH_PID + rank)
        finished.log(MOVING, ago_s=DAY_S).log(Ending(), ago_s=DAY_S - rank % 2)  # two names
        os.utime(finished.directory, (time.time() - 2 * DAY_S,) * 2)
    os.utime(logdir / "jobs/old", (time.time() - DAY_S,) * 2)
    for number in range(1, jobs):
        shutil.copytree(logdir / "jobs/old", logdir / f"jobs/old{number}")


def status_s(logdir: Path, variables: Mapping[str, str]) -> float:
    running, times = Rank(logdir, "running"), []
    for _ in range(REPEATS):
        running.log(MOVING)
        began = time.perf_counter()
        done = run("status", "--json", "--logdir", logdir, env=variables)
        times.append(time.perf_counter() - began)
        assert len(json.loads(done.stdout)["jobs"]) == 1
    return statistics.median(times)


def scans_ms(logdir: Path) -> list[float]:
    scanner, times = JobScanner(logdir, search_s=60), []
    for _ in range(2):
        began = time.thread_time()
        scanner.scan()
        times.append(1000 * (time.thread_time() - began))
    return times


def start(logdir: Path, driver: Driver) -> DaemonProcess:
    arguments = ("--interval", INTERVAL_S)
    daemon = DaemonProcess(logdir, logdir.with_suffix(".txt"), arguments, env=driver.environment)
    daemon.next_up()
    return daemon


def time_status(folder: Path, driver: Driver, jobs: int) -> None:
    print("| Finished jobs | With a daemon, s | Direct reading, s | No GPU, s | Scans' CPU, ms |")
    for count, ranks in ((1, 1), (jobs, 1), (jobs, 8)):
        log_finished_jobs(logdir := folder / f"runs-{count}-{ranks}", count, ranks)
        times = [status_s(logdir, driver.environment), status_s(logdir, {})]
        daemon = start(logdir, driver)
        try:
            times.insert(0, status_s(logdir, driver.environment))
        finally:
            daemon.stop()
        cells = [f"{count:,} of {ranks} ranks", *(f"{seconds:.2f}" for seconds in times)]
        print(
            "| {} | {:.0f}, then {:.0f} |".format(" | ".join(cells), *scans_ms(logdir)), flush=True
        )


def watch_daemon(logdir: Path, driver: Driver, directories: int, seconds: float) -> None:
    Rank(logdir, "hung").log(STUCK)
    if directories:
        for spoil in bad_logs.SPOILERS:
            spoil(Rank(logdir, spoil.__name__).log(MOVING))
        for number in range(directories):
            os.mkdir(logdir / f"jobs/{number}")
    daemon, began = start(logdir, driver), time.monotonic()
    try:
        first_mib, alert_s = daemon.process.memory_info().rss / 2**20, None
        while time.monotonic() < began + seconds:
            if alert_s is None and "job hung of" in daemon.output:
                alert_s = round(time.monotonic() - began)
            time.sleep(0.5)
        (reader,) = (p for p in daemon.process.children() if "jobs.helper" in str(p.cmdline()))
        last_mib, reader_mib = (p.memory_info().rss / 2**20 for p in (daemon.process, reader))
        reader_cpu = sum(reader.cpu_times()[:2]) / seconds
    finally:
        daemon.stop()
    entries = daemon.entries()[1:-1]
    missed = (
        entries[-1].step - entries[0].step + 1 - sum("utilization" in e.scalars for e in entries)
    )
    off_s = max(abs(e.records("sample")[0]["span_s"] - INTERVAL_S) for e in entries)
    print(
        f"{directories:,} directories: {missed} of {len(entries)} samples missed, spans within "
        f"{1000 * off_s:.0f} ms. The daemon went from {first_mib:.1f} to {last_mib:.1f} MiB. Its "
        f"reader: {reader_mib:.0f} MiB, {reader_cpu:.1%} of a core. Alert at {alert_s} s.",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=2000, help="0 leaves `status` out")
    parser.add_argument(
        "--directories", type=int, default=1_000_000, help="0 leaves the daemon out"
    )
    parser.add_argument("--seconds", type=float, default=60.0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # An installed package has its bytecode. Compiling it anew takes longer than all the rest.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ["PYTHONPYCACHEPREFIX"] = str(folder / "bytecode")
        driver = Driver(folder / "driver", build_library(folder))
        if options.jobs:
            time_status(folder, driver, options.jobs)
        for count in (0, options.directories) if options.directories else ():
            watch_daemon(folder / f"flood{count}", driver, count, options.seconds)


if __name__ == "__main__":
    main()

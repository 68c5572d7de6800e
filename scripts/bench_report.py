#!/usr/bin/env python3
"""How fast the report reads, beside TensorBoard's EventAccumulator, and how that scales.

The logs come from the real writers, on the tests' simulated clock. It needs no GPU.
"""

import itertools
import math
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

sys.path.append(str(Path(__file__).parents[1]))

from gpumond.logs.reader import find_runs
from gpumond.logs.writer import Rotation
from gpumond.model.catalogue import GPU_METRICS
from gpumond.model.samples import Process
from gpumond.report.build import Request, build_report
from gpumond.report.period import Period
from tests.report.simulation import EPOCH, log_gpu, running

DAY_S = 86_400
PEAK_RSS = """
import sys
from gpumond.cli import main
main(["report", "--json", sys.argv[1]], standalone_mode=False)
print([line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")][0])
"""


def gpu_log(logdir: Path, days: float) -> Path:
    def sample(number: int) -> dict[str, object]:
        values = {metric.tag: random.uniform(1, 99) for metric in GPU_METRICS}
        return values | {"health/up": 1, "processes": [Process(number // 700, 9000, 90)]}

    log_gpu(logdir, int(days * DAY_S / 5), sample, interval_s=5, rotation=Rotation(max_age_s=DAY_S))
    return logdir


def job_log(logdir: Path, length_s: float, ranks: int = 1) -> Path:
    for number in range(ranks):
        with running(logdir, rank=number) as rank:
            for _ in rank.timer.steps(range(int(length_s / 2.7))):
                for label in ("forward", "backward", "optimizer", "log"):
                    with rank.timer(label):
                        rank.work(700 * rank.random.uniform(0.8, 1.1), 600)
                rank.timer.count(samples=256)
    return logdir


def seconds(*works: Callable[[], object]) -> list[float]:
    """The least CPU time of each, in five tries. They take turns, since a machine's pace drifts."""
    least = [math.inf] * len(works)
    for _, (number, work) in itertools.product(range(5), enumerate(works)):
        began = time.process_time()
        work()
        least[number] = min(least[number], time.process_time() - began)
    return least


def report(logdir: Path, since: float = -math.inf) -> Callable[[], object]:
    return lambda: build_report(Request([logdir], period=Period(since)))


def peak_mib(logdir: Path) -> str:
    output = subprocess.check_output([sys.executable, "-c", PEAK_RSS, logdir], text=True)
    return f"{int(output.split()[-1]) / 1024:.0f} MiB"


def beside_tensorboard(name: str, logdir: Path) -> None:
    (run,) = find_runs(logdir)
    megabytes = sum(path.stat().st_size for path in run.iterdir()) / 1e6
    ours, theirs = seconds(report(logdir), lambda: EventAccumulator(str(run)).Reload())
    print(f"{name}, {megabytes:.0f} MB: {ours:.2f} s; EventAccumulator {theirs:.1f} s", end="")
    print(f", {theirs / ours:.1f} times as long", flush=True)


def main(scratch: Path) -> None:
    gpu_day, gpu_days = gpu_log(scratch / "day", 1), gpu_log(scratch / "days", 10)
    job_hours, job_day = job_log(scratch / "hours", DAY_S / 10), job_log(scratch / "job", DAY_S)
    beside_tensorboard("A GPU-day at 5 s", gpu_day)
    beside_tensorboard("A rank-day with five regions", job_day)
    beside_tensorboard("A tenth of that", job_hours)
    print(f"Peak RSS for 1 and 10 GPU-days: {peak_mib(gpu_day)}, {peak_mib(gpu_days)}")
    print(f"Peak RSS for 0.1 and 1 rank-day: {peak_mib(job_hours)}, {peak_mib(job_day)}")
    whole, last_hour = seconds(report(gpu_days), report(gpu_days, EPOCH + 10 * DAY_S - 3600))
    print(f"10 GPU-days: {whole:.2f} s; their last hour, with --since: {last_hour:.2f} s")
    few, many = seconds(*(report(job_log(scratch / f"{n} ranks", 900, n)) for n in (8, 64)))
    print(f"8 and 64 ranks of 15 minutes: {few / 8 * 1e3:.0f} and {many / 64 * 1e3:.0f} ms each")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(Path(directory))

#!/usr/bin/env python3
"""How fast the report reads, and how that scales. It writes its own logs, and needs no GPU.

Usage: bench_report.py [CHECKOUT...]    other checkouts to time beside this one

What another checkout imports, such as the first release's orjson, can go on PYTHONPATH.
"""

import os
import random
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path, PurePath

sys.path.insert(0, str(Path(__file__).parents[1]))

from gpumond.logs.entries import Entry, Header, Run
from gpumond.logs.records import job_records, samples
from gpumond.logs.writer import Rotation, RunWriter
from gpumond.model import points
from gpumond.model.metrics import client_tags
from gpumond.model.metrics.catalogue import GPU_METRICS
from gpumond.model.region_stats import TIMES, Measure, RegionStats, Site
from gpumond.model.roles import role_of
from gpumond.model.samples import Gpu, Process, Sample

CHECKOUT = Path(__file__).parents[1]
EPOCH, DAY_S, STEP_S = 1_750_000_000, 86_400, 2.7
TRIES = 5
SITES = {Site("step", "step", None, "step"): 1.0} | {
    Site(label, "region", "step", "step", None, role_of(label)): share
    for label, share in (("forward", 0.3), ("backward", 0.5), ("optimizer", 0.1), ("log", 0.1))
}
REPORT = """
import sys, time
from pathlib import Path
from gpumond.report.build import Request, build_report
from gpumond.report.period import Period
began = time.process_time()
build_report(Request([Path(sys.argv[1])], period=Period(float(sys.argv[2]))))
print(time.process_time() - began)
print([line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")][0])
"""


def gpu_log(logdir: Path, days: int) -> Path:
    writer = RunWriter(logdir, rotation=Rotation(max_age_s=DAY_S))
    for step in range(days * DAY_S // 5):
        values = {metric.tag: random.uniform(1, 99) for metric in GPU_METRICS} | {"health/up": 1}
        process, now = Process(step // 700, 9000, 90), EPOCH + 5 * (step + 1)
        sample = Sample(Gpu(0, "GPU-0"), step, now, 5, "nvml", values, processes=(process,))
        notes, standing = samples.records_of(sample), [samples.process_record(process)]
        writer.write(samples.run_of(sample, 5), Entry(step, now, values, notes, standing))
    writer.close()
    return logdir


def job_log(logdir: Path, length_s: float, ranks: int = 1) -> Path:
    """As the timer logs it: after 300 points, details come with every 16th."""
    writer, launch = RunWriter(logdir), points.Launch("job", 0, EPOCH, "train")
    for rank in range(ranks):
        header = Header("job", "node", rank, f"GPU-{rank}", job="job", rank=rank, pid=rank)
        run = Run(PurePath(f"jobs/job/rank{rank}-gpu_{rank}"), header)
        histograms: dict[object, Measure] = defaultdict(Measure)
        for step in range(int(length_s / STEP_S)):
            has_details = step < 300 or step % 16 == 0
            point = point_of(step, histograms, has_details)
            scalars = dict(client_tags.level_scalars(point.allocator, point.rss_mib, None))
            for site, stats in point.regions.items():
                scalars.update(client_tags.region_scalars(site, stats, 1))
            if not has_details:
                scalars = {tag: v for tag, v in scalars.items() if not client_tags.is_detail(tag)}
            notes, standing = ([job_records.encode(each, point.ended)] for each in (point, launch))
            writer.write(run, Entry(step, point.ended, scalars, notes, standing))
    writer.close()
    return logdir


def point_of(step: int, histograms: dict[object, Measure], has_details: bool) -> points.Point:
    regions = {site: RegionStats(calls=1) for site in SITES}
    for site, stats in regions.items():
        stats.cuda_delta_mib.add(0)
        stats.rss_delta_mib.add(0)
        for name in TIMES:
            ms = 1e3 * STEP_S * SITES[site] * random.uniform(0.9, 1.1)
            getattr(stats, name).add(ms)
            histograms[site, name].add_times([ms])
            if has_details:
                getattr(stats, name).buckets = histograms.pop((site, name)).buckets
    began, ended = EPOCH + STEP_S * step, EPOCH + STEP_S * (step + 1)
    return points.Point(
        began,
        ended,
        regions,
        points.Steps(step, step, 1, began, ended, step, 1e3 * STEP_S),
        {"": points.Throughput(STEP_S, {"samples": 256})},
        points.Allocator(9000, 12_000, 11_000, 0, 0),
        rss_mib=2000,
        at_step_end=True,
        read_after_step=step,
        shared_mib=500,
    )


def measure(name: str, logdir: Path, checkouts: list[Path], since: float = 0) -> None:
    """The least CPU time of several tries. Checkouts take turns, since a machine's pace drifts."""
    tries = defaultdict(list)
    for checkout in checkouts * TRIES:
        command = [sys.executable, "-c", REPORT, logdir, str(since)]
        paths = filter(None, [str(checkout), os.environ.get("PYTHONPATH")])
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
        output = subprocess.check_output(command, cwd=logdir, env=environment)
        tries[checkout].append(tuple(map(float, output.split())))
    megabytes = sum(path.stat().st_size for path in logdir.rglob("*tfevents*")) / 1e6
    results = (f"{s:.2f} s in {kib / 1024:.0f} MiB" for s, kib in map(min, tries.values()))
    print(f"{name}, {megabytes:.0f} MB: {'; '.join(results)}", flush=True)


def main(scratch: Path, checkouts: list[Path]) -> None:
    print("CPU time and peak RSS of:", "; ".join(map(str, checkouts)))
    measure("A GPU-day at 5 s", gpu_log(scratch / "day", 1), checkouts)
    measure("5 GPU-days", days := gpu_log(scratch / "days", 5), checkouts)
    measure("Their last hour, with --since", days, checkouts, EPOCH + 5 * DAY_S - 3600)
    measure("A rank-day with five regions", job_log(scratch / "job", DAY_S), checkouts)
    measure("A tenth of that", job_log(scratch / "hours", DAY_S / 10), checkouts)
    for ranks in (8, 64):
        logdir = job_log(scratch / f"{ranks} ranks", 900, ranks)
        measure(f"{ranks} ranks of 15 minutes", logdir, checkouts)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(Path(directory), [CHECKOUT, *(Path(name).absolute() for name in sys.argv[1:])])

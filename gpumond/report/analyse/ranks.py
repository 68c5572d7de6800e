"""One process of a job, with the sums of all that it has logged."""

import functools
from collections import defaultdict
from dataclasses import dataclass

from gpumond.logs.entries import Header
from gpumond.model.points import Allocator, Ending, OutOfMemory, Point, Throughput
from gpumond.model.region_stats import RegionStats
from gpumond.report.analyse.downsample import Curve
from gpumond.report.analyse.series import BATCHES_CHARTED, BATCHES_KEPT, StepSeries
from gpumond.report.analyse.step_profile import StepProfile
from gpumond.report.analyse.steps import Regions, StepLog, merge_into
from gpumond.report.period import Period
from gpumond.report.read.jobs import JobProcess
from gpumond.report.read.records import LogReader

REGIONS_CHARTED = 8


def gpu_name(header: Header) -> str:
    """Empty for a run that is of no GPU."""
    return "" if header.gpu_index is None else f"GPU {header.gpu_index}"


@dataclass
class CudaMemory:
    """torch's allocator on one GPU."""

    header: Header
    total_mib: float | None
    last: Allocator
    peak_mib: float = 0.0
    reserved_mib: float = 0.0  # the most since the first step ended
    retries_before: int = 0  # until the first step ended: cuDNN's search causes some

    @property
    def retries(self) -> int:
        return self.last.retries - self.retries_before

    def add(self, allocator: Allocator, *, is_first_step: bool) -> None:
        self.last = allocator
        self.peak_mib = max(self.peak_mib, allocator.peak_mib, allocator.allocated_mib)
        self.reserved_mib = max(self.reserved_mib, allocator.reserved_mib)
        if is_first_step:
            self.reserved_mib, self.retries_before = allocator.reserved_mib, allocator.retries


class Rank:
    def __init__(self, process: JobProcess, period: Period, *, for_charts: bool = False) -> None:
        self.process = process
        self.number = process.rank
        self.period = process.period.within(period)
        self.from_the_start = period.since <= min(f.period.since for f in process.files)
        self.gpus = {gpu_name(f.header): f.header for f in process.files if gpu_name(f.header)}
        series = StepSeries(BATCHES_CHARTED if for_charts else BATCHES_KEPT)
        self.steps = StepLog(series, from_the_start=self.from_the_start)
        self.outside: Regions = {}  # those of phases, and those that lie in no step
        self.before_steps: Regions = {}  # those of them that ended before the first step did
        self.throughput: dict[str, Throughput] = defaultdict(Throughput)
        self.cuda: dict[str, CudaMemory] = {}
        self.rss_mib: float | None = None  # the most
        self.first_region_began: float | None = None
        self.oom: OutOfMemory | None = None  # the last
        self.oom_count = 0
        self.ending: Ending | None = None
        self.memory_curves: dict[str, Curve] = defaultdict(Curve)  # "tensors" and "RSS"
        self.call_curves: dict[str, Curve] = {}  # of the outermost regions, until there are steps
        self._for_charts = for_charts

    @functools.cached_property
    def profile(self) -> StepProfile | None:
        return StepProfile.of(self.steps)

    def read(self, reader: LogReader, period: Period) -> "Rank":
        for file, _, _, values in reader.read(self.process.files, period, of_job=True):
            for value in values:
                if isinstance(value, Point):
                    self._add(value, file.header)
                elif isinstance(value, OutOfMemory):
                    self.oom, self.oom_count = value, self.oom_count + 1
                elif isinstance(value, Ending):
                    self.ending = value
        for site, stats in self.steps.close().items():
            merge_into(self.outside, site, stats)
        return self

    def _add(self, point: Point, header: Header) -> None:
        self.ending = None  # a reset ends a run, but not the process
        self.first_region_began = self.first_region_began or point.began
        is_before_steps = self.steps.began is None
        for site, stats in point.regions.items():
            if not site.in_training_step:
                if is_before_steps:
                    self.before_steps.setdefault(site, RegionStats()).merge(stats)
                merge_into(self.outside, site, stats)
        for phase, counted in point.throughput.items():
            self.throughput[phase].add(counted.seconds, counted.counts)
        if point.rss_mib:
            self.rss_mib = max(self.rss_mib or 0, point.rss_mib)
        gpu = gpu_name(header)
        if point.allocator and gpu:
            memory = self.cuda.get(gpu) or self._add_gpu(header, point.allocator)
            memory.add(point.allocator, is_first_step=is_before_steps and bool(point.steps))
        self.steps.add(point, gpu)
        if self._for_charts:
            self._extend_curves(point)

    def _extend_curves(self, point: Point) -> None:
        """These are not in the series of steps, since they go on where there are no steps."""
        if point.allocator:
            self.memory_curves["tensors"].add(point.ended, point.allocator.allocated_mib)
        if point.rss_mib:
            self.memory_curves["RSS"].add(point.ended, point.rss_mib)
        for site, stats in point.regions.items():
            has_room = site.path in self.call_curves or len(self.call_curves) < REGIONS_CHARTED
            if self.steps.began is None and not site.parent and has_room:
                mean_ms = (stats.gpu_ms if stats.gpu_ms.weight else stats.host_ms).mean or 0.0
                self.call_curves.setdefault(site.path, Curve()).add(point.ended, mean_ms)

    def _add_gpu(self, header: Header, allocator: Allocator) -> CudaMemory:
        memory = CudaMemory(header, self.process.gpu_memory_mib[header.gpu_index], allocator)
        if not self.from_the_start:
            memory.retries_before = allocator.retries
        return self.cuda.setdefault(gpu_name(header), memory)

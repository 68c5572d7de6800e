"""All that one process of a job has logged."""

import functools
from collections import defaultdict
from dataclasses import dataclass

from gpumond.logs.entries import Header
from gpumond.model.points import Allocator, Ending, OutOfMemory, Point, Throughput
from gpumond.model.region_stats import RegionStats
from gpumond.report.load.jobs import JobProcess
from gpumond.report.load.rank_traces import RankTraces
from gpumond.report.load.reading import Reader
from gpumond.report.load.step_profile import StepProfile
from gpumond.report.load.steps import StepLog
from gpumond.report.load.stretches import stretches
from gpumond.report.load.windows import Regions, gpu_name, merge_into
from gpumond.report.period import Period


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


class Rank:
    def __init__(self, process: JobProcess, period: Period, *, traced: bool = False) -> None:
        self.process = process
        self.number = process.rank
        self.period = process.period.within(period)
        self.from_the_start = period.since <= min(f.period.since for f in process.files)
        self.gpus = {gpu_name(f.header): f.header for f in process.files if gpu_name(f.header)}
        self.traces = RankTraces() if traced else None
        self.steps = StepLog(from_the_start=self.from_the_start)
        self.outside: Regions = {}
        """The regions of phases, and those that lie in no step."""
        self.before_steps: Regions = {}
        """Those of them that ended before the first step did."""
        self.throughput: dict[str, Throughput] = defaultdict(Throughput)
        self.cuda: dict[str, CudaMemory] = {}
        self.rss_mib: float | None = None  # the most
        self.first_region_began: float | None = None
        self.oom: OutOfMemory | None = None  # the last
        self.oom_count = 0
        self.ending: Ending | None = None

    @functools.cached_property
    def profile(self) -> StepProfile | None:
        return StepProfile.of(self.steps)

    def read(self, reader: Reader, period: Period) -> "Rank":
        length_s = self.period.length_s if len(self.gpus) < 2 else 0  # their points must line up
        items = reader.records(self.process.files, period)
        if self.traces:
            items = self.traces.watching(reader, items)
        for file, entries in stretches(items, length_s):
            for value in reader.job_values(file, entries):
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
        readings = [self.rss_mib, point.rss_mib, point.most_rss_mib]
        self.rss_mib = max(filter(None, readings), default=None)
        gpu = gpu_name(header)
        if point.allocator and gpu:
            self._note_allocator(point.allocator, header, is_before_steps and bool(point.steps))
        self.steps.add(point, gpu)

    def _note_allocator(self, allocator: Allocator, header: Header, is_first_step: bool) -> None:
        name = gpu_name(header)
        if name not in self.cuda:
            total_mib = self.process.gpu_memory_mib[header.gpu_index]
            self.cuda[name] = CudaMemory(header, total_mib, allocator)
            self.cuda[name].retries_before = 0 if self.from_the_start else allocator.retries
        memory = self.cuda[name]
        memory.last = allocator
        memory.peak_mib = max(memory.peak_mib, allocator.peak_mib, allocator.allocated_mib)
        memory.reserved_mib = max(memory.reserved_mib, allocator.reserved_mib)
        if is_first_step:
            memory.reserved_mib, memory.retries_before = allocator.reserved_mib, allocator.retries

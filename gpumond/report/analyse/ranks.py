"""One process of a job, with the sums of all that it has logged."""

from collections import defaultdict
from dataclasses import dataclass, replace

from gpumond.logs.entries import Header
from gpumond.model.captures import CaptureNote
from gpumond.model.points import (
    Allocator,
    Ending,
    OutOfMemory,
    Point,
    StepSource,
    Throughput,
    standing_of,
)
from gpumond.report.analyse.capture.logged import CaptureLog, RssWithoutCaptures
from gpumond.report.analyse.clock import WallClock
from gpumond.report.analyse.downsample import Curve
from gpumond.report.analyse.lines.idle import LineAccount
from gpumond.report.analyse.probe_log import ProbeLog
from gpumond.report.analyse.steps.log import StepLog
from gpumond.report.analyse.steps.profile import StepProfile
from gpumond.report.analyse.steps.series import BATCHES_CHARTED, BATCHES_KEPT, StepSeries
from gpumond.report.analyse.vitals import Vitals
from gpumond.report.period import Period
from gpumond.report.read.exits import exit_of
from gpumond.report.read.index import LogFile
from gpumond.report.read.jobs import JobProcess
from gpumond.report.read.records import LogReader

REGIONS_CHARTED = 8
_SAME_TIME_S = 0.001


def gpu_name(header: Header) -> str:
    """Empty for a run that is of no GPU."""
    return "" if header.gpu_index is None else f"GPU {header.gpu_index}"


@dataclass
class CudaMemory:
    """torch's allocator on one GPU."""

    header: Header
    total_mib: float | None
    peak_mib: float = 0.0
    reserved_mib: float = 0.0  # the most since the first step ended
    retries_before: int = 0  # until the first step ended: cuDNN's search causes some
    retries: int = 0  # since then

    def add(self, allocator: Allocator, *, is_first_step: bool) -> None:
        if is_first_step:
            self.reserved_mib, self.retries_before = 0.0, allocator.retries or 0
        self.peak_mib = max(self.peak_mib, allocator.peak_mib, allocator.allocated_mib)
        self.reserved_mib = max(self.reserved_mib, allocator.reserved_mib)
        self.retries = (allocator.retries or 0) - self.retries_before


class Rank:
    def __init__(self, reader: LogReader, process: JobProcess, period: Period, for_charts: bool):
        self.process = process
        self.number = process.rank
        self.period = process.period.within(period)
        self.is_cut = period.until < process.period.until  # it goes on after what was asked for
        self.clock = WallClock(process.period.until)
        self.silent_s = 0.0  # for which it stayed on its GPU after its last entry
        self.from_the_start = period.since <= min(f.period.since for f in process.files)
        self.gpus = {gpu_name(f.header): f.header for f in process.files if gpu_name(f.header)}
        self.source: StepSource | None = None  # what its steps were found by
        self.cuda: dict[str, CudaMemory] = {}
        self.rss_mib: float | None = None  # the most
        self.oom: OutOfMemory | None = None  # the last
        self.oom_count = 0
        self.ending: Ending | None = None
        self.vitals = Vitals(self.number)
        self.exit = None if self.is_cut else exit_of(reader, process)  # as its launcher saw it
        self.memory_curves: dict[str, Curve] = defaultdict(Curve)  # "tensors" and "RSS"
        self.capture_log = CaptureLog()
        self.probes = ProbeLog()
        self._for_charts = for_charts
        self._standing = 0
        self._start_over()
        self._read(reader, period)
        self.profile = StepProfile.of(self.steps)
        has_peers = any((file.header.world_size or 1) > 1 for file in process.files)
        self.lines: LineAccount | None = None  # without enough stack samples
        if self.profile:
            self.lines = LineAccount.of(self.steps.stacks, self.profile, has_peers=has_peers)

    @property
    def data_wait_ms(self) -> tuple[float, float]:
        """Per step: what the GPU stood through, and all. Samples serve where no region does."""
        if self.profile and self.profile.data:
            return self.profile.exposed_wait_ms, sum(wait.host_ms for wait in self.profile.data)
        return (self.lines.data.idle_ms, self.lines.data.ms) if self.lines else (0.0, 0.0)

    def _start_over(self) -> None:
        series = StepSeries(BATCHES_CHARTED if self._for_charts else BATCHES_KEPT)
        self.steps = StepLog(series, from_the_start=self.from_the_start)
        self.throughput: dict[str, Throughput] = defaultdict(Throughput)
        self.probes = self.probes.for_other_steps()
        self.captured_steps = 0  # that a capture slowed, and that `steps` leaves out
        self.captured_s = 0.0
        self._captured_until = 0.0
        self._rss = RssWithoutCaptures()
        self.first_region_began: float | None = None
        self.call_curves: dict[str, Curve] = {}  # of the outermost regions, until there are steps

    def _read(self, reader: LogReader, period: Period) -> None:
        began = self.process.launch.process_began
        clocks: dict[int | None, WallClock] = defaultdict(lambda: WallClock(began))
        for file, entry, _, values in reader.read(self.process.files, period, of_job=True):
            if values:
                clocks[file.header.gpu_index].add(entry.wall_time, values[0])
            for value in values:
                self.vitals.add(entry.wall_time, value)
                if isinstance(value, Point):
                    self._add(value, file)
                elif isinstance(value, OutOfMemory):
                    self.oom, self.oom_count = value, self.oom_count + 1
                elif isinstance(value, CaptureNote):
                    self.capture_log.add(entry.wall_time, value)
                elif isinstance(value, Ending):
                    self.ending = value
        self.ending = self.ending if self.vitals.state.has_ended else None
        self.vitals.close(self.ending)
        self.steps.close()
        self.clock = max(clocks.values(), key=lambda c: c.last + c.set_back_s, default=self.clock)
        if self.clock.set_back_s:
            self.period = Period(began, self.clock.last + self.clock.set_back_s).within(period)

    def _add(self, point: Point, file: LogFile) -> None:
        self.ending = None  # a reset ends a run, but not the process
        standing = standing_of(point.source) if point.regions else self._standing
        if standing < self._standing:
            return
        if standing > self._standing:
            self._standing = standing
            if self.steps.began:  # otherwise they have only come ahead of the first point
                self.capture_log = CaptureLog()
            self._start_over()
        if point.steps or (point.regions and not self.steps.began):
            self.source = point.source
        if point.probed:
            self.probes.add(point.probed)
        self.first_region_began = self.first_region_began or point.began
        for phase, counted in point.throughput.items():
            self.throughput[phase].add(counted.seconds, counted.counts)
        if point.rss_mib:
            self.rss_mib = max(self.rss_mib or 0, point.rss_mib)
        gpu = gpu_name(file.header)
        if (allocator := point.allocator) and gpu:
            if gpu not in self.cuda:
                total_mib = file.launch.gpu_memory_mib if file.launch else None
                earlier = 0 if self.from_the_start else allocator.retries or 0
                self.cuda[gpu] = CudaMemory(file.header, total_mib, retries_before=earlier)
            self.cuda[gpu].add(allocator, is_first_step=bool(point.steps and not self.steps.began))
        self.steps.add(self._without_captured_steps(self._rss.corrected(point)), gpu)
        if self._for_charts:
            self._extend_curves(point)

    def _without_captured_steps(self, point: Point) -> Point:
        """Each GPU of the process has a point of the same steps."""
        if point.captured_s is None:
            return point
        if (steps := point.steps) and steps.ended > self._captured_until:
            self._captured_until, self.steps.last_step = steps.ended + _SAME_TIME_S, steps.last
            self.captured_steps += steps.count
            self.captured_s += point.captured_s or 0.0
        outside = {
            site: stats for site, stats in point.regions.items() if not site.in_training_step
        }
        return replace(
            point, regions=outside, steps=None, throughput={}, pauses=None, at_step_end=False
        )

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

"""Summing the daemon's samples of a period."""

import bisect
import dataclasses
import heapq
import math
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from gpumond.logs.entries import Header
from gpumond.model.alerts import FIRING, RESOLVED
from gpumond.model.samples import Incident, Owner, Process, Sample, gpu_label
from gpumond.model.xid import APPLICATION_ERRORS
from gpumond.report.analyse.downsample import Curve, Trend
from gpumond.report.analyse.steps.log import StepLog
from gpumond.report.period import Period
from gpumond.report.read.devices import CountedSample

THROTTLED = {cause: f"throttled/{cause}_percent" for cause in ("power", "thermal", "hardware")}
MEANS = (
    "utilization", "utilization/sm", "utilization/tensor", "power/watts", "clocks/sm_mhz",
    *THROTTLED.values(), "cpu/percent", "cpu/iowait_percent",
)  # fmt: skip
PEAKS = (
    "memory_used", "memory_used/peak", "memory/total_mib", "temperature/celsius", "clocks/sm_mhz",
    "ram/used_mib", "ram/total_mib",
)  # fmt: skip
CHARTED = (
    "utilization", "utilization/sm", "memory_used/peak", "power/watts", "temperature/celsius",
    "cpu/percent",
)  # fmt: skip

_SHARED_WITH_INSTANCES = ("temperature/celsius", "clocks/sm_mhz", *THROTTLED.values())

IDLE_BELOW_PERCENT = 1.0
HELD_FROM_MIB = 1024.0
BUSY_FROM_PERCENT = 70.0
NARROW_BELOW_SHARE = 0.3

_DRIVER_LAG_S = 0.1  # by which its utilization trails the GPU
_PROCESSES_KEPT = 256
_XIDS_KEPT = 64


@dataclass(frozen=True)
class XidEvent:
    """An Xid error, with its repeats within one sample."""

    code: int
    wall_time: float
    message: str

    @property
    def is_application_error(self) -> bool:
        return self.code in APPLICATION_ERRORS


@dataclass
class ProcessSums:
    """Sums over the samples that list one compute process."""

    pid: int
    owner: Owner
    present_s: float = 0.0
    measured_s: float = 0.0
    busy_s: float = 0.0
    memory_mib: float = 0.0  # the most


@dataclass
class SampleSums:
    """Sums over some of a device's samples."""

    span_s: float = 0.0
    narrow_s: float = 0.0  # kernels ran, and left most of the SMs idle
    narrow_lost_s: float = 0.0
    listed_s: float = 0.0
    processes: dict[int, ProcessSums] = field(default_factory=dict)
    # For how long there were so many processes.
    seconds_by_count: dict[int, float] = field(default_factory=lambda: defaultdict(float))
    _sums: dict[str, list[float]] = field(default_factory=lambda: {t: [0.0, 0.0] for t in MEANS})

    def add(self, sample: Sample, span_s: float) -> None:
        self.span_s += span_s
        values = sample.values
        self.add_to_means(values, span_s)
        busy, sm = values.get("utilization", 0.0), values.get("utilization/sm", math.inf)
        if busy >= BUSY_FROM_PERCENT and sm < NARROW_BELOW_SHARE * busy:
            self.narrow_s += span_s
            self.narrow_lost_s += (busy - sm) / 100 * span_s

    def add_to_means(self, values: Mapping[str, float], span_s: float) -> None:
        for tag, sums in self._sums.items():
            if tag in values:
                sums[0] += values[tag] * span_s
                sums[1] += span_s

    def add_listing(self, processes: Sequence[Process], span_s: float) -> None:
        self.listed_s += span_s
        self.seconds_by_count[len(processes)] += span_s
        for process in processes:
            if (sums := self.processes.get(process.pid)) is None:
                sums = self.processes[process.pid] = ProcessSums(process.pid, process.owner)
            sums.present_s += span_s
            sums.memory_mib = max(sums.memory_mib, process.memory_mib or 0.0)
            if process.utilization is not None:
                sums.measured_s += span_s
                sums.busy_s += process.utilization / 100 * span_s
        if len(self.processes) > 2 * (len(processes) + _PROCESSES_KEPT):
            self._forget_brief_processes(processes)

    def _forget_brief_processes(self, present: Sequence[Process]) -> None:
        """Keeps those present, and of the others those that stayed longest."""
        kept = {process.pid: self.processes[process.pid] for process in present}
        gone = (sums for pid, sums in self.processes.items() if pid not in kept)
        longest = heapq.nlargest(_PROCESSES_KEPT, gone, key=lambda sums: sums.present_s)
        self.processes = kept | {sums.pid: sums for sums in longest}

    def mean(self, tag: str) -> float | None:
        total, span_s = self._sums[tag]
        return total / span_s if span_s else None

    def integral(self, tag: str) -> float | None:
        """Over the seconds in which it was measured."""
        total, span_s = self._sums[tag]
        return total if span_s else None


@dataclass
class IdlePeriod:
    """An unbroken stretch in which memory was held and no kernel ran."""

    began: float = 0.0
    span_s: float = 0.0
    memory_mib: float = 0.0
    joules: float | None = None
    holder: Process | None = None


class Hardware:
    """A card, MIG instance or host, as the daemon saw it. `steps` tells when a job trained."""

    def __init__(self, header: Header, steps: StepLog | None = None, for_charts: bool = False):
        self.header = header
        label = gpu_label(header.gpu_index, header.gpu_instance, header.compute_instance)
        self.name = f"GPU {label}"
        self.ranks: list[int] = []
        self.period = Period(math.inf, -math.inf)
        self.whole, self.training = SampleSums(), SampleSums()
        self.peaks: dict[str, float] = {}
        self.steady_peaks: dict[str, float] = {}  # after a job's start-up, in which another may end
        self.down_s = 0.0
        self.incidents: dict[object, Incident] = {}  # the first of each sort, with the count of all
        self.xids: deque[XidEvent] = deque(maxlen=_XIDS_KEPT)  # the latest, oldest first
        self.longest_idling = IdlePeriod()
        self.curves: dict[str, Curve] = defaultdict(Curve)
        self.trend = Trend()  # while a job trained on it
        self._for_charts = for_charts
        self._training = sorted(steps.spans) if steps else []
        self.steady_from = -math.inf
        if steps and steps.steady.count:  # loading and compiling hold memory, and are no fault
            self.steady_from = steps.steady.began
        self._idling: IdlePeriod | None = None
        self._listed: Sequence[Process] | None = None
        self._unlisted_s = 0.0

    @property
    def in_scope(self) -> SampleSums:
        """The samples that lie within training if there are any, and else all."""
        return self.training if self.training.span_s else self.whole

    def add(self, counted: CountedSample) -> None:
        sample, span_s, incidents = counted
        for incident in incidents:
            self._note(incident)
        if not span_s:
            return
        began, values = sample.wall_time - sample.span_s, sample.values
        self.period = Period(min(self.period.since, began), sample.wall_time)
        all_sums = [self.whole]
        if self._is_training(sample):
            all_sums.append(self.training)
            self.trend.add(sample.wall_time - sample.span_s / 2, values)
        for sums in all_sums:
            sums.add(sample, span_s)
        self._unlisted_s += span_s
        if sample.processes is not None:
            self._listed = [process for process in sample.processes if process.compute]
            # What used the card during a job's start-up did not slow its steps.
            for sums in all_sums if sample.wall_time > self.steady_from else ():
                sums.add_listing(self._listed, self._unlisted_s)
            self._unlisted_s = 0.0
        _raise_peaks(self.peaks, values)
        if sample.wall_time > self.steady_from:
            _raise_peaks(self.steady_peaks, values)
        if values.get("health/up") == 0:
            self.down_s += span_s
        self._follow_idling(sample, span_s)
        if self._for_charts:
            for tag in values.keys() & CHARTED:  # some are read only every 5 s
                self.curves[tag].add(sample.wall_time, values[tag], max(sample.span_s, 5.0))

    def add_of_card(self, counted: CountedSample) -> None:
        """A MIG instance shares its card's clock, heat and faults, but no neighbour's Xids."""
        sample, span_s, incidents = counted
        for incident in incidents:
            is_its_own = incident.gpu_instance in (None, self.header.gpu_instance)
            if is_its_own and incident.kind not in ("gpu_down", "gpu_up"):  # it logs those itself
                self._note(incident)
        values = {tag: sample.values[tag] for tag in _SHARED_WITH_INSTANCES if tag in sample.values}
        self.whole.add_to_means(values, span_s)
        if self._is_training(sample):
            self.training.add_to_means(values, span_s)
            self.trend.add(sample.wall_time - sample.span_s / 2, values)
        _raise_peaks(self.peaks, values)

    def _is_training(self, sample: Sample) -> bool:
        began = sample.wall_time - sample.span_s - _DRIVER_LAG_S
        index = bisect.bisect(self._training, began, key=lambda span: span.since)
        return index > 0 and sample.wall_time <= self._training[index - 1].until

    def _note(self, incident: Incident) -> None:
        if incident.kind == "xid" and incident.code is not None:
            self.xids.append(XidEvent(incident.code, incident.wall_time, incident.message))
        if incident.kind not in (FIRING, RESOLVED):  # an alert repeats what the samples say
            first = self.incidents.get((incident.kind, incident.code))
            counted = first and dataclasses.replace(first, count=first.count + incident.count)
            self.incidents[incident.kind, incident.code] = counted or incident

    def _follow_idling(self, sample: Sample, span_s: float) -> None:
        values, began = sample.values, sample.wall_time - span_s
        held_mib = values.get("memory_used", 0.0)
        is_idle = values.get("utilization", math.inf) < IDLE_BELOW_PERCENT
        if not is_idle or held_mib < HELD_FROM_MIB or self._listed == []:
            self._idling = None
        elif began >= self.steady_from:
            idling = self._idling = self._idling or IdlePeriod(began)
            idling.span_s += span_s
            idling.memory_mib = held_mib
            if "power/watts" in values:
                idling.joules = (idling.joules or 0.0) + values["power/watts"] * span_s
            idling.holder = max(self._listed or (), key=lambda p: p.memory_mib or 0, default=None)
            if idling.span_s >= self.longest_idling.span_s:
                self.longest_idling = idling


def _raise_peaks(peaks: dict[str, float], values: Mapping[str, float]) -> None:
    for tag in PEAKS:
        if values.get(tag, -1) > peaks.get(tag, -1):
            peaks[tag] = values[tag]

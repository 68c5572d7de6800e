"""Who used the GPUs, and how much."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from gpumond.model.samples import Process
from gpumond.report.read.devices import CountedSample
from gpumond.report.read.jobs import Job

By = Literal["user", "job", "gpu"]

NOBODY, UNKNOWN = "(no process)", "(unknown)"
SHARING_RULE = (
    "Busy time is time in which a kernel ran. On a shared GPU it is split by the processes' own "
    "utilization, and idle time by the memory that they hold; either is split equally where that "
    "is not known. Energy is the whole card's, split as the time is. A process counts as forgotten "
    "while it holds memory and runs no kernel for 30 minutes or more; shorter gaps are only idle."
)

_STALE_AFTER_S = 60.0
_FORGOTTEN_FROM_S = 1800.0  # as for the alert memory_idle
_IDLE_BELOW_SHARE = 0.001


@dataclass(slots=True)
class GpuTime:
    """Time and energy on GPUs. A figure is None until a sample has had it."""

    busy_s: float | None = None
    idle_s: float | None = None
    unknown_s: float = 0.0  # the GPU gave no utilization: it was down, or in MIG mode
    joules: float | None = None
    forgotten_s: float = 0.0  # the part of `idle_s` that is of forgotten processes
    forgotten_mib_s: float = 0.0  # what those held, also while others kept the GPU busy

    @property
    def busy_share(self) -> float | None:
        """Of the time that was measured."""
        if self.busy_s is None or not (measured_s := self.busy_s + (self.idle_s or 0.0)):
            return None
        return self.busy_s / measured_s

    @property
    def span_s(self) -> float:
        return (self.busy_s or 0.0) + (self.idle_s or 0.0) + self.unknown_s

    def add(self, other: "GpuTime", of_busy: float = 1.0, of_idle: float = 1.0) -> None:
        """Take a share of the other's busy time, and one of the rest."""
        busy_s = (other.busy_s or 0.0) * of_busy
        if other.busy_s is not None and other.idle_s is not None:
            self.busy_s = (self.busy_s or 0.0) + busy_s
            self.idle_s = (self.idle_s or 0.0) + other.idle_s * of_idle
        self.unknown_s += other.unknown_s * of_idle
        self.forgotten_s += other.forgotten_s * of_idle
        self.forgotten_mib_s += other.forgotten_mib_s * of_idle
        if other.joules is not None and (span_s := other.span_s):
            share = (busy_s + (span_s - (other.busy_s or 0.0)) * of_idle) / span_s
            self.joules = (self.joules or 0.0) + other.joules * share


Namer = Callable[[Process, str, float], str]
"""Gives the name under which a process counts, on a host, at a time."""


def user_of(process: Process, host: str, wall_time: float) -> str:
    return process.owner.user or UNKNOWN


def job_namer(jobs: Sequence[Job]) -> Namer:
    """The scheduler's name if there is one, else the timer's, else the program and its user."""
    timed: dict[object, list[Job]] = defaultdict(list)
    for job in jobs:
        for each in job.processes:
            timed[each.host, each.pid].append(job)

    def job_of(process: Process, host: str, wall_time: float) -> str:
        owner = process.owner
        if owner.slurm_job or owner.pod:
            return owner.places[0]
        for job in timed.get((host, process.pid), ()):
            if job.period.since <= wall_time <= job.period.until + _STALE_AFTER_S:
                return job.name
        return str(owner) if owner.program else UNKNOWN

    return job_of


@dataclass(slots=True)
class _Pause:
    """How long a process has run no kernel, and what of that is yet to be called forgotten."""

    length_s: float = 0.0
    idle_s: float = 0.0
    mib_s: float = 0.0

    def extend(self, span_s: float, idle_s: float, memory_mib: float, account: GpuTime) -> None:
        self.length_s += span_s
        self.idle_s += idle_s
        self.mib_s += memory_mib * span_s
        if self.length_s >= _FORGOTTEN_FROM_S:
            account.forgotten_s += self.idle_s
            account.forgotten_mib_s += self.mib_s
            self.idle_s = self.mib_s = 0.0


class UsageSplitter:
    """The split of one GPU's time among users or jobs, made whenever processes are listed."""

    def __init__(self, usage: dict[str, GpuTime], host: str, namer: Namer | str) -> None:
        """Where `namer` is a name, all counts under it."""
        self._usage = usage
        self._host = host
        self._namer = namer
        self._pending = GpuTime()
        self._present: Sequence[Process] | None = None
        self._pauses: dict[int, _Pause] = {}  # by PID
        self._wall_time = 0.0

    def add(self, counted: CountedSample) -> None:
        sample, span_s, _ = counted
        busy, watts = sample.values.get("utilization"), sample.values.get("power/watts")
        if sample.wall_time - sample.span_s - self._wall_time > _STALE_AFTER_S:  # it was stopped
            self.close()
        joules = None if watts is None else watts * span_s
        if busy is None:
            self._pending.add(GpuTime(None, None, span_s, joules))
        else:
            self._pending.add(GpuTime(span_s * busy / 100, span_s * (1 - busy / 100), 0.0, joules))
        self._wall_time = sample.wall_time
        if sample.processes is not None:
            self._present = [process for process in sample.processes if process.compute]
            is_work_seen = any(each.utilization for each in (*sample.processes, *sample.exited))
            self._charge([process for process in sample.exited if process.compute], is_work_seen)
        elif self._pending.span_s > _STALE_AFTER_S:
            self._present = None
            self._charge()

    def close(self) -> None:
        """What is pending goes to those who were there last."""
        self._charge()
        self._present, self._pauses = None, {}

    def _charge(self, exited: Sequence[Process] = (), is_work_seen: bool = False) -> None:
        """`is_work_seen` is of any process, one that only draws too."""
        use, self._pending = self._pending, GpuTime()
        if not use.span_s:
            return
        present, working = self._present or (), [*(self._present or ()), *exited]
        of_idle = _shares([process.memory_mib for process in present])
        self._follow_pauses(use, of_idle, is_work_seen)
        if isinstance(self._namer, str) or self._present is None:
            self._usage[self._namer if isinstance(self._namer, str) else UNKNOWN].add(use)
            return
        of_busy = _shares([process.utilization for process in working])
        of_idle += [0.0] * len(exited)
        for process, busy, idle in zip(working, of_busy, of_idle, strict=True):
            self._account_of(process).add(use, busy, idle)
        if not present:
            self._usage[NOBODY].add(use, of_busy=0.0 if working else 1.0)

    def _follow_pauses(self, use: GpuTime, of_idle: Sequence[float], is_work_seen: bool) -> None:
        """A pause ends when its process works, may have worked, or is gone."""
        before, self._pauses = self._pauses, {}
        is_gpu_idle = use.busy_share is not None and use.busy_share < _IDLE_BELOW_SHARE
        for process, share in zip(self._present or (), of_idle, strict=True):
            if process.utilization:
                continue
            # The driver rounds light work down to 0%, so 0 counts only if another's work is seen.
            if is_gpu_idle or (is_work_seen and process.utilization == 0):
                pause = self._pauses[process.pid] = before.get(process.pid) or _Pause()
                idle_s, memory_mib = (use.idle_s or 0.0) * share, process.memory_mib or 0.0
                pause.extend(use.span_s, idle_s, memory_mib, self._account_of(process))

    def _account_of(self, process: Process) -> GpuTime:
        if isinstance(self._namer, str):
            return self._usage[self._namer]
        return self._usage[self._namer(process, self._host, self._wall_time)]


def _shares(amounts: Sequence[float | None]) -> list[float]:
    """In proportion. One that is unknown counts as the mean of the rest; all 0 count alike."""
    known = [amount for amount in amounts if amount is not None]
    if not any(known):
        return [1 / len(amounts) for _ in amounts]
    mean = sum(known) / len(known)
    filled = [mean if amount is None else amount for amount in amounts]
    total = sum(filled)
    return [amount / total for amount in filled]

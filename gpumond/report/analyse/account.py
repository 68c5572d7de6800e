"""The account of a job's time, or of the usage of some GPUs: all that the rules can know."""

import functools
from collections import defaultdict
from dataclasses import dataclass, field

from gpumond.model.captures import Capture
from gpumond.model.locations import Location
from gpumond.report.analyse.hardware import Hardware
from gpumond.report.analyse.lines.idle import LineAccount
from gpumond.report.analyse.lines.savings import Savings
from gpumond.report.analyse.ranks import Rank
from gpumond.report.analyse.steps.log import Regions
from gpumond.report.analyse.steps.profile import StepProfile
from gpumond.report.analyse.usage import By, GpuTime
from gpumond.report.read.commands import LoggedCommand
from gpumond.report.read.jobs import Job

_ALIKE_SHARE = 0.01


@dataclass
class Account:
    by: By | None = None  # set in a report on usage
    command_error: str | None = None  # how the command of `gpumond run` ended, if not well
    for_charts: bool = False  # whether to keep curves, and finer series
    command: LoggedCommand | None = None  # set if the latest one timed nothing
    job: Job | None = None
    ranks: list[Rank] = field(default_factory=list)
    worker_regions: Regions = field(default_factory=dict)
    gpus: list[Hardware] = field(default_factory=list)
    hosts: list[Hardware] = field(default_factory=list)
    usage: dict[str, GpuTime] = field(default_factory=lambda: defaultdict(GpuTime))
    has_other_gpus: bool = False  # logged at the time, but not known to be the job's
    is_one_command: bool = False  # all that was read is of one `gpumond run`
    _savings: dict[Rank, Savings] = field(default_factory=dict)
    captures: list[Capture] = field(default_factory=list)  # the oldest first

    @functools.cached_property
    def profiles(self) -> dict[Rank, StepProfile]:
        """The mean step of each rank that has steps."""
        return {rank: rank.profile for rank in self.ranks if rank.profile}

    @functools.cached_property
    def lead(self) -> Rank | None:
        """The rank whose figures stand for the job: the one whose steps are the shortest.

        The others' steps also hold their wait for a phase that only this rank runs.
        """
        times = {rank: profile.step_ms for rank, profile in self.profiles.items()}
        limit_ms = min(times.values(), default=0.0) * (1 + _ALIKE_SHARE)
        fastest = (rank for rank, step_ms in times.items() if step_ms <= limit_ms)
        return next(fastest, None) or next(iter(self.ranks), None)

    def gpus_of(self, rank: Rank) -> list[Hardware]:
        return [gpu for gpu in self.gpus if rank.number in gpu.ranks]

    @property
    def has_many_hosts(self) -> bool:
        hosts = {gpu.header.host for gpu in self.gpus} | {rank.process.host for rank in self.ranks}
        return len(hosts) > 1

    def label_of(self, rank: Rank, name: str) -> str:
        """Of the GPU that a rank knows by this name. The daemon may give it another number."""
        uuid = rank.gpus[name].gpu_uuid
        labels = (gpu.name for gpu in self.gpus_of(rank) if gpu.header.gpu_uuid == uuid)
        return next(labels, f"{name} of {rank.process.host}" if self.has_many_hosts else name)

    def busy_share(self, rank: Rank) -> float | None:
        """The share of its training in which kernels ran. Its GPUs may take turns, so they add."""
        means = [gpu.training.mean("utilization") for gpu in self.gpus_of(rank)]
        known = [mean for mean in means if mean is not None]
        return min(sum(known) / 100, 1.0) if known else None

    def working_share(self, rank: Rank) -> float | None:
        """The same, or else what its stack samples say, which also serve without a GPU."""
        busy = self.busy_share(rank) if rank.profile and rank.profile.step.on_gpu else None
        if busy is not None or rank.lines is None:
            return busy
        return 1 - rank.lines.whole.idle_ms / rank.lines.step_ms

    def savings_of(self, rank: Rank, lines: LineAccount) -> Savings:
        if rank not in self._savings:
            busy, (data_ms, _) = self.busy_share(rank), rank.data_wait_ms
            self._savings[rank] = Savings(lines, rank.probes.setup, busy, data_ms)
        return self._savings[rank]

    def quote(self, location: Location | None) -> str | None:
        quotes = (rank.probes.sources.quote(location) for rank in self.ranks if location)
        return next(filter(None, quotes), None)

    def host_of(self, rank: Rank) -> Hardware | None:
        names = [rank.process.host, *(gpu.header.host for gpu in self.gpus_of(rank))]
        return next((host for host in self.hosts if host.header.host in names), None)

"""What a rule is, what it gives, and the words that rules share."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from gpumond.model.locations import Location
from gpumond.model.printing import units
from gpumond.report.analyse.account import Account
from gpumond.report.analyse.cpu_use import CpuUse
from gpumond.report.analyse.hardware import Hardware
from gpumond.report.analyse.lines.idle import LineAccount
from gpumond.report.analyse.ranks import Rank
from gpumond.report.analyse.steps.profile import Part, StepProfile

FindingKind = Literal[
    "input_bound", "host_sync", "launch_bound", "low_sm_activity", "memory_leak", "memory_pressure",
    "straggler", "stall", "throttled", "shared_gpu", "gpu_fault", "idle_allocation",
    "slowdown", "outside_steps", "gpu_idle", "slow_kernels", "hang", "crash",
]  # fmt: skip


@dataclass(frozen=True)
class Cost:
    """What removing the cause is expected to save. What cannot be estimated is None."""

    text: str
    ms_per_step: float | None = None
    share: float | None = None  # of a step or, without steps, of the time that was watched

    @classmethod
    def of_step(cls, ms: float, step_ms: float) -> "Cost":
        ms = min(ms, step_ms)  # threads can wait at the same time
        share = ms / step_ms
        text = f"{units.millis(ms)} of each {units.millis(step_ms)} step ({units.percent(share)})"
        return cls(text, ms, share)

    def as_estimate(self) -> "Cost":
        return replace(self, text=f"an estimated {self.text}")


@dataclass(frozen=True)
class Finding:
    kind: FindingKind
    title: str
    evidence: Sequence[str]
    cost: Cost
    advice: str
    region: str | None = None
    rank: int | None = None
    gpu: str | None = None
    location: Location | None = None  # in the user's code
    cause: str | None = None  # one of the words that the manual lists
    figures: Mapping[str, float | None] = field(default_factory=dict)
    weight: float | None = None  # for ranking, as a share of the run's time; by default the cost's
    source: str | None = None  # the line at `location`, if its file is at hand and unchanged

    @property
    def placed_title(self) -> str:
        is_placed = self.location is None or str(self.location) in self.title
        return self.title if is_placed else f"{self.title}, at {self.location}"


FindingRule = Callable[[Account], Iterable[Finding]]


def per_rank(check: Callable[[Account, Rank, StepProfile], Finding | None]) -> FindingRule:
    """Makes a rule of a check of one rank's steps."""

    def rule(account: Account) -> Iterable[Finding]:
        for rank, profile in account.profiles.items():
            if finding := check(account, rank, profile):
                yield replace(finding, rank=rank.number)

    return rule


def with_lines(check: Callable[[Account, Rank, LineAccount], Iterable[Finding]]) -> FindingRule:
    """Makes a rule of a check of one rank's stack samples."""

    def rule(account: Account) -> Iterable[Finding]:
        for rank in account.profiles:
            for finding in check(account, rank, rank.lines) if rank.lines else ():
                yield replace(finding, rank=rank.number)

    return rule


def per_gpu(check: Callable[[Account, Hardware], Finding | None]) -> FindingRule:
    """Makes a rule of a check of one GPU."""

    def rule(account: Account) -> Iterable[Finding]:
        for gpu in account.gpus:
            if finding := check(account, gpu):
                yield replace(finding, gpu=gpu.name)

    return rule


def own_code_of(part: Part) -> str:
    """A region's name for the time that none of the regions inside it took."""
    if part.site.kind == "step":
        return "the untimed part of the step" if part.children else "the step"
    return f"the untimed part of {quoted(part.path)}" if part.children else quoted(part.path)


def quoted(name: str) -> str:
    return f"'{name}'"


def cores_in_use(use: CpuUse) -> str:
    return f"The job keeps {use.cores:.1f} of its {_cores(use.limit)} busy."


def more_cores(use: CpuUse) -> str:
    setting = "a container's CPU limit" if use.is_quota else "--cpus-per-task, or taskset"
    return f"The job has {_cores(use.limit)}: ask for more ({setting})."


def _cores(count: float) -> str:
    return f"{count:g} core{'s' * (count != 1)}"

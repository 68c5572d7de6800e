"""What the probes find: where the training thread stands, and how the process is set up."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from gpumond.model.locations import Location

Scope = Literal["start", "step", "outside", "worker"]
"""Before the first region, in a training step that ended, at any other time, or in a worker."""

Activity = Literal[
    "data", "loader_start", "first_batch", "forward", "backward", "optimizer", "collective",
    "compile", "other",
]  # fmt: skip
"""What torch's frames in a stack say that the thread is doing."""

LOADING: tuple[Activity, ...] = ("data", "loader_start", "first_batch")


class Stack(NamedTuple):
    """What a sample saw, folded to the user's own lines."""

    scope: Scope
    region: str  # the PATH of the innermost open one, or ""
    activity: Activity
    is_queue_empty: bool | None  # the GPU's; None where there is none, or it could not be asked
    own: tuple[Location, ...] = ()  # innermost first
    library: str = ""  # the function that the first of those called, such as "torch.save"
    innermost: str = ""  # the library's function that was running
    call: str = ""  # what the running function was calling that is not Python, such as "item"

    @property
    def location(self) -> Location | None:
        return self.own[0] if self.own else None


@dataclass(slots=True)
class StackTime:
    """The sums of the samples that saw one stack."""

    samples: int = 0
    ms: float = 0.0
    step_ms: float = 0.0  # the mean host time of the steps that they fell in

    def merge(self, other: "StackTime") -> None:
        if ms := self.ms + other.ms:
            self.step_ms += (other.step_ms - self.step_ms) * other.ms / ms
        self.samples += other.samples
        self.ms = ms


Stacks = dict[Stack, StackTime]


def add_time(stacks: Stacks, stack: Stack, time: StackTime) -> None:
    stacks.setdefault(stack, StackTime()).merge(time)


def folded(stacks: Stacks, limit: int) -> Stacks:
    """The `limit` that matter most, and the others without their lines. No time is lost."""

    def weight(stack: Stack) -> float:
        return stacks[stack].ms * (4 if stack.is_queue_empty else 1)

    kept: Stacks = {}
    for number, stack in enumerate(sorted(stacks, key=weight, reverse=True)):
        add_time(kept, stack if number < limit else Stack(*stack[:4]), stacks[stack])
    return kept


@dataclass(frozen=True)
class Loader:
    """The settings of the DataLoader that the loop waits for."""

    num_workers: int
    pin_memory: bool
    persistent_workers: bool
    prefetch_factor: int | None = None
    batch_size: int | None = None
    is_iterable: bool = False  # its data set, which each worker then goes through


@dataclass(frozen=True)
class Optimizer:
    name: str
    tensors: int
    update: Literal["fused", "foreach", "loop"] | None  # how it goes through them, where known
    can_fuse: bool  # whether it takes `fused=True`


@dataclass(frozen=True)
class Setup:
    """How the training is set up. What no sample has come across is None."""

    loader: Loader | None = None
    workers_restart: bool | None = None  # whether new ones were seen to start between steps
    optimizer: Optimizer | None = None
    parameters: Mapping[str, int] | None = None  # their numbers, by dtype
    convolution_share: float | None = None  # of the parameters
    autocast: str | None = None  # its dtype, or "off"
    tf32: bool | None = None  # for matrix products
    capability: int | None = None  # the card's major version: from 7 on, it has tensor cores
    anomaly_detection: bool = False
    deterministic: bool = False
    launch_blocking: bool = False


@dataclass(frozen=True)
class Compile:
    """One run of torch.compile's compiler."""

    function: Location | None  # None for a backward pass
    step: int | None
    ms: float
    is_recompile: bool
    reason: str | None = None  # of a recompile, in words of our own that hold no values


@dataclass(frozen=True)
class Resources:
    """What a process and all its descendants use, and what they may use."""

    span_s: float  # since the last reading
    cores: float  # kept busy in that time
    cpus: int  # in its affinity
    first_cpu: int  # which tells whether two ranks have the same ones
    cpu_quota: float | None  # its cgroup's, in cores
    children: int
    children_mib: float  # without mapped files; pages that they share count once
    memory_limit_mib: float | None  # its cgroup's
    memory_used_mib: float | None  # of that, without the cache that can be dropped
    children_cores: float = 0.0  # of `cores`
    preempted: float = 0.0  # the share of the span in which a training step waited for a core
    in_steps: float = 1.0  # the share of the span that training steps took
    step: int | None = None  # the latest training step to have begun


@dataclass(frozen=True)
class Probed:
    """What the probes have found since they last went into a point."""

    stacks: Stacks = field(default_factory=dict)
    digests: Mapping[str, str] = field(default_factory=dict)  # of the files that those name
    setup: Setup | None = None
    compiles: Sequence[Compile] = ()
    resources: Resources | None = None

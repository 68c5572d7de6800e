"""Marks: all that the program's threads tell our own, in the order in which it happened."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from gpumond.client.cuda.streams import Device, Stream
from gpumond.client.record.tree import Node
from gpumond.model.points import Allocator, Pauses, StepSource
from gpumond.model.probes import Compile, Resources, Setup, Stack

Outcome = Literal["raised", "abandoned", "cancelled"] | None
"""How a region ended, if not normally.

An abandoned one is counted without a time, since its true end was missed. A cancelled one is as
if it had never begun.
"""


@dataclass(frozen=True, eq=False)
class MemoryReading:
    """Bytes, at a region's start or end."""

    device: Device | None
    rss: int
    allocated: int = 0
    peak: int = 0
    ever_allocated: int | None = None


class MemoryUse(NamedTuple):
    """What one occurrence did to memory."""

    cuda_delta_mib: float | None
    cuda_peak_mib: float | None
    rss_delta_mib: float
    weight: int


class GpuTimes(NamedTuple):
    """A region's times on its stream."""

    ms: float | None = None  # None where it could not be read
    inner_ms: float = 0.0  # in the regions inside it
    away_ms: float = 0.0  # in the phases that interrupted it, which `ms` leaves out
    lag_ms: float | None = None
    overlapped: bool = False


GpuRow = tuple[float | None, float, float, float | None, bool]
"""The fields of `GpuTimes`."""


class Start:
    """The mark of a region's start. Times of marks are readings of the system's clock.

    The recorder fills in the slots, since an `__init__` would double the cost.
    """

    __slots__ = (
        "began", "gpu", "inner_ms", "interrupts", "memory", "node", "occurrence", "parent", "step",
        "stream", "thread", "weight",
    )  # fmt: skip

    node: Node
    parent: "Start | None"
    step: int | None  # the latest training step to have begun
    occurrence: int
    thread: int
    weight: int  # how many occurrences it stands for; 0 if it is only counted
    began: float
    stream: Stream | None
    memory: MemoryReading | None
    interrupts: "tuple[Start, ...]"  # the open regions whose times leave this one's out

    # The consumer alone writes these two.
    gpu: GpuRow | None  # the future of `region.result()`
    inner_ms: float  # the host's time in the regions inside it that have been finished


class FinishedRegion(NamedTuple):
    """One pass through a region that has ended."""

    start: Start
    ended: float
    host_ms: float  # without the phases that interrupted it
    outcome: Outcome
    memory: MemoryUse | None

    @property
    def gpu(self) -> GpuTimes:
        return GpuTimes(*self.start.gpu or ())


End = tuple[Start, float, float, Outcome, MemoryUse | None]
"""The mark of a region's end: the fields of a `FinishedRegion`, at a quarter of the cost."""


@dataclass(slots=True)
class StepCounts:
    """What `count()` was given within a step."""

    step: Start
    counts: Mapping[str, float]


@dataclass(frozen=True)
class Counts:
    """What `count()` was given outside any step."""

    phase: str  # its PATH, or "" outside phases
    counts: Mapping[str, float]
    since: float  # when that phase began
    now: float


@dataclass(frozen=True)
class MemoryLevels:
    """How much memory the process holds."""

    allocators: Mapping[Device, Allocator]
    rss_mib: float | None = None
    shared_mib: float | None = None
    after_step: int | None = None  # None where they were not read between steps


@dataclass(frozen=True)
class StepsBegin:
    """From here on, points are drawn at the training step."""

    step: int


@dataclass(frozen=True)
class Restart:
    """The log goes on in a new directory: the step number has fallen, or all is to be forgotten."""

    keep_results: bool


@dataclass(frozen=True)
class NewSource:
    """From here on, steps are found in this way, or are the program's own."""

    source: StepSource | None


@dataclass(frozen=True)
class Capturing:
    """From here on, a capture slows the training steps, or no longer does."""

    is_on: bool


@dataclass(frozen=True)
class Sample:
    """A look at a stack, which stands for `ms` of its thread's time."""

    time: float
    ms: float
    stack: Stack
    may_be_in_step: bool


@dataclass(frozen=True)
class SourceFile:
    """A file of the user's that a sample names."""

    file: str
    digest: str


Message = (
    Counts | StepCounts | MemoryLevels | Pauses | StepsBegin | Restart | NewSource | Capturing
    | Sample | SourceFile | Setup | Compile | Resources
)  # fmt: skip
Mark = End | Node | Message | threading.Event
"""A Node is one pass through a region that is only counted. An Event is set once it is reached."""

"""The protocol for a source of GPU readings, and the messages that it delivers."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from gpumond.model.samples import Gpu, Process
from gpumond.sources.schedule import Schedule


@dataclass(frozen=True)
class SourceOptions:
    """The settings that a source needs to open."""

    interval_s: float
    gpm: bool = True


@dataclass(frozen=True)
class GpuReading:
    """One interval of one GPU. With no values the GPU is down, and `failing` says why."""

    index: int
    tick: int
    span_s: float
    values: Mapping[str, float] = field(default_factory=dict)
    methods: Mapping[str, str] = field(default_factory=dict)
    unsupported: Mapping[str, str] = field(default_factory=dict)
    failing: Mapping[str, str] = field(default_factory=dict)
    first: bool = False
    """The first since sampling started or resumed, so it may cover little of the interval."""
    sampling_s: float | None = None


@dataclass(frozen=True)
class ProcessListing:
    """The processes on a GPU now, with their utilization over the last `span_s`."""

    index: int
    span_s: float
    processes: tuple[Process, ...]


@dataclass(frozen=True)
class Xid:
    index: int
    code: int


@dataclass(frozen=True)
class Ended:
    """A source's last message: it has failed, and will deliver no more."""

    cause: str


SourceData = GpuReading | ProcessListing | Xid
Deliver = Callable[[SourceData | Ended], None]


@dataclass(frozen=True)
class Inventory:
    """The GPUs that a source found, and the UUIDs of those that it could read."""

    gpus: tuple[Gpu, ...]
    answering: frozenset[str]


class Source(Protocol):
    """A way to read GPUs. The constructor finds the GPUs, or raises DriverError."""

    name: str
    inventory: Inventory

    @property
    def slowness_s(self) -> float:
        """How long a gap between readings is normal for this source, going by recent gaps."""

    def watch(self, gpus: Sequence[Gpu], schedule: Schedule, deliver: Deliver) -> None:
        """Start delivering, from other threads. GPUs go by UUID; their index is only a label."""

    def finish(self, timeout_s: float) -> None:
        """Deliver the current, partial interval."""

    def close(self) -> None: ...


def memory_by_pid(rows: Iterable[tuple[int, float | None]]) -> dict[int, float | None]:
    """Under MIG, a process is listed once for each instance that it uses."""
    memory: dict[int, float | None] = {}
    for pid, mib in rows:
        memory[pid] = memory.get(pid) if mib is None else (memory.get(pid) or 0) + mib
    return memory

"""The protocol for a source of GPU readings, and the messages that it delivers."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from gpumond.model.samples import Gpu, GpuKey, Process
from gpumond.sources.schedule import Schedule


@dataclass(frozen=True)
class SourceOptions:
    """The settings that a source needs to open."""

    interval_s: float
    gpm: bool = True


@dataclass(frozen=True)
class GpuReading:
    """One interval of one GPU. With no values the GPU is down, and `failing` says why."""

    key: GpuKey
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

    key: GpuKey
    span_s: float
    processes: tuple[Process, ...]
    # Of the driver's lists that are usually empty: those that were not, and those that failed.
    filled: frozenset[str] = frozenset()
    failed: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Xid:
    """An error on a card. The driver may say which of its MIG instances had it."""

    key: GpuKey
    code: int
    gpu_instance: int | None = None


@dataclass(frozen=True)
class LayoutChanged:
    """A card's MIG mode or instances differ from the inventory, so a new source is needed."""

    removed: tuple[GpuKey, ...] = ()


@dataclass(frozen=True)
class Ended:
    """A source's last message: it has failed, and will deliver no more."""

    cause: str


SourceData = GpuReading | ProcessListing | Xid | LayoutChanged
Deliver = Callable[[SourceData | Ended], None]


@dataclass(frozen=True)
class Inventory:
    """The cards that a source found, and the UUIDs of the devices that it could read."""

    gpus: tuple[Gpu, ...]
    answering: frozenset[str]
    instances: Mapping[str, tuple[Gpu, ...]] = field(default_factory=dict)
    """By their card's UUID. A card whose layout could not be read is left out."""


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

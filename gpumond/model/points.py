"""What the client logs of a job. Times named `began` and `ended` are Unix times.

Nothing changes a Point, its Steps or its Allocator. They are not frozen, since a report makes them
for each entry, and a frozen one takes four times as long to create.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from gpumond.model.probes import Probed
from gpumond.model.region_stats import RegionStats, Site

StepSource = Literal["optimizer", "backward", "lightning", "transformers", "batches", "calls"]
"""What steps were found by, in a program that does not time itself."""


def standing_of(source: StepSource | None) -> int:
    """Of what one process logs, only the highest counts: its own regions, training, inference."""
    return 2 if source is None else 0 if source in ("batches", "calls") else 1


@dataclass(frozen=True)
class Launch:
    """What holds for a whole run, beyond its header."""

    launch: str  # the same on all ranks and new for each launch, whatever the job was named
    part: int  # counts this process's directories: a falling step or a reset begins the next
    process_began: float
    program: str
    worker: int | None = None  # the DataLoader worker that this process is
    torch: str | None = None
    gpu_memory_mib: float | None = None
    cpus: int | None = None
    ram_mib: float | None = None
    rendezvous: str | None = None  # where its ranks meet: HOST:PORT, or a digest of an MPI job
    commit: str | None = None  # of the git checkout that the program runs from


@dataclass(slots=True)
class Steps:
    """The training steps that ended within a point."""

    first: int
    last: int
    count: int
    began: float
    ended: float
    slowest: int  # the one with the most host time
    slowest_ms: float


@dataclass(slots=True)
class Throughput:
    """What was counted in training or in one phase, and the time that it took."""

    seconds: float = 0.0
    counts: dict[str, float] = field(default_factory=dict)

    def add(self, seconds: float, counts: Mapping[str, float]) -> None:
        self.seconds += seconds
        for name, amount in counts.items():
            self.counts[name] = self.counts.get(name, 0) + amount


@dataclass(slots=True)
class Allocator:
    """torch's CUDA allocator on one GPU. The counts run from the start of the process."""

    allocated_mib: float
    reserved_mib: float
    peak_mib: float  # since anyone last reset torch's peak counter
    retries: int | None  # only torch's own allocator counts these
    ooms: int | None


@dataclass(frozen=True)
class Pauses:
    """Python's garbage collections within a point."""

    count: int = 0
    total_ms: float = 0.0
    max_ms: float = 0.0
    in_steps_ms: float = 0.0  # of those that fell in training steps
    in_steps_max_ms: float = 0.0

    def __add__(self, other: "Pauses") -> "Pauses":
        return Pauses(
            self.count + other.count,
            self.total_ms + other.total_ms,
            max(self.max_ms, other.max_ms),
            self.in_steps_ms + other.in_steps_ms,
            max(self.in_steps_max_ms, other.in_steps_max_ms),
        )


@dataclass(slots=True)
class Point:
    """The regions that ended on one GPU since its last point.

    What belongs to the whole process (throughput, RSS, pauses) is in one of its runs only.
    """

    began: float
    ended: float
    regions: Mapping[Site, RegionStats]
    steps: Steps | None = None
    throughput: Mapping[str, Throughput] = field(default_factory=dict)  # by phase; "" is training
    allocator: Allocator | None = None
    rss_mib: float | None = None
    at_step_end: bool = False  # whether those two were read between steps, and so compare well
    pauses: Pauses | None = None
    read_after_step: int | None = None  # which step's end that was
    shared_mib: float | None = None  # the part of that RSS that is mapped files or shared memory
    source: StepSource | None = None  # None where the program placed the regions
    probed: Probed | None = None
    captured_s: float | None = None  # set if a capture slowed its steps, which then have no times


@dataclass(frozen=True)
class OutOfMemory:
    """A CUDA out-of-memory error."""

    regions: Sequence[str]  # the PATHs that were open, outermost first
    step: int | None
    message: str
    allocator: Allocator | None


@dataclass(frozen=True)
class Ending:
    """The client closed the run. A process that was killed leaves none."""

    error: str | None = None  # the type of the exception that ended it, or such as "status 1"

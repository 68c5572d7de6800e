"""What the daemon knows about a GPU, and what it hands to its outputs."""

from collections.abc import Mapping
from dataclasses import dataclass, field

SOURCE_TITLES = {
    "nvml": "NVML",
    "smi": "nvidia-smi",
    "replay": "a replay of a recording, not this machine",
}


@dataclass(frozen=True)
class Gpu:
    """A GPU's identity. One that does not answer may be known only by its index."""

    index: int
    uuid: str | None = None
    name: str | None = None
    pci_bus_id: str | None = None
    driver: str | None = None
    mig: bool = False


@dataclass(frozen=True)
class Owner:
    """The owner of a process. A field that cannot be known for sure is None."""

    user: str | None = None
    program: str | None = None
    slurm_job: str | None = None
    container: str | None = None
    pod: str | None = None

    @property
    def places(self) -> list[str]:
        names = {"Slurm job": self.slurm_job, "pod": self.pod, "container": self.container}
        return [f"{kind} {name}" for kind, name in names.items() if name]

    def __str__(self) -> str:
        known = ", ".join(filter(None, [self.user, *self.places]))
        return f"{self.program or 'unknown program'} ({known or 'owner unknown'})"


@dataclass(frozen=True)
class Process:
    """A process on one GPU. Sources give the first four fields; the daemon adds the rest."""

    pid: int
    memory_mib: float | None = None
    utilization: float | None = None
    compute: bool = True  # false for one that only draws, such as a display server
    owner: Owner = Owner()
    slot: int | None = None
    idle_s: float | None = None
    first_seen: float | None = None
    last_seen: float | None = None


@dataclass(frozen=True)
class Incident:
    """An event that an operator should know about, such as an Xid error."""

    kind: str
    gpu_index: int
    wall_time: float
    message: str
    code: int | None = None
    count: int = 1
    alert: str | None = None  # the name of the one that fires or is resolved


@dataclass(frozen=True)
class Sample:
    """One interval of one GPU or, where `gpu` is None, of the host."""

    gpu: Gpu | None
    step: int
    wall_time: float  # of the interval's end
    span_s: float
    source: str
    values: Mapping[str, float]
    methods: Mapping[str, str] = field(default_factory=dict)
    """How each tag is measured. It includes tags that are not read in every interval."""
    unavailable: Mapping[str, str] = field(default_factory=dict)
    """Why each thing that the source tried to read is missing."""
    processes: tuple[Process, ...] | None = None
    """None where they were not listed in this interval."""
    started: tuple[Process, ...] = ()
    exited: tuple[Process, ...] = ()
    incidents: tuple[Incident, ...] = ()

    @property
    def up(self) -> bool:
        return self.values.get("health/up") == 1


def tags_by_method(methods: Mapping[str, str]) -> dict[str, str]:
    """Each method, with the list of the tags that it gives."""
    return {
        method: ", ".join(sorted(tag for tag in methods if methods[tag] == method))
        for method in sorted(set(methods.values()))
    }

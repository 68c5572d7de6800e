"""What the daemon knows about a GPU, and what it hands to its outputs."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

SOURCE_TITLES = {
    "nvml": "NVML",
    "smi": "nvidia-smi",
    "replay": "a replay of a recording, not this machine",
}


GpuKey = int | str
"""What tells a daemon's devices apart: a card's index, or a MIG instance's UUID and profile."""


@dataclass(frozen=True)
class MigInstance:
    """A part of a card. Compute instances of one GPU instance share its memory and activity."""

    card_uuid: str
    gpu_instance: int
    compute_instance: int
    profile: str  # such as 3g.40gb


def gpu_label(index: int | None, gpu_instance: int | None, compute_instance: int | None = 0) -> str:
    """What follows the word GPU: "0" for a card, and "0 MIG 2" or "0 MIG 2.1" for an instance."""
    if gpu_instance is None:
        return str(index)
    if compute_instance:
        return f"{index} MIG {gpu_instance}.{compute_instance}"
    return f"{index} MIG {gpu_instance}"


@dataclass(frozen=True)
class Gpu:
    """A card, or a MIG instance of the card `index`. A silent card may have only its index."""

    index: int
    uuid: str | None = None
    name: str | None = None
    pci_bus_id: str | None = None
    driver: str | None = None
    mig: bool = False
    instance: MigInstance | None = None

    @property
    def key(self) -> GpuKey:
        return f"{self.uuid} {self.instance.profile}" if self.instance else self.index

    @property
    def place(self) -> tuple[int, int | None, int | None]:
        """The card's index, and the IDs of the GPU instance and the compute instance."""
        if self.instance is None:
            return self.index, None, None
        return self.index, self.instance.gpu_instance, self.instance.compute_instance

    @property
    def label(self) -> str:
        return gpu_label(*self.place)

    def with_instance(self, uuid: str, instance: MigInstance) -> "Gpu":
        """An instance of this card, named as the driver names it."""
        name = f"{self.name or 'GPU'} MIG {instance.profile}"
        return replace(self, uuid=uuid, name=name, instance=instance)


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

    @property
    def is_mps_server(self) -> bool:
        """It runs its clients' kernels, and the driver credits it with their work."""
        return (self.program or "").startswith("nvidia-cuda-mps")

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
    gpu_index: int | None  # None if it concerns a job
    wall_time: float
    message: str
    code: int | None = None
    count: int = 1
    alert: str | None = None  # the name of the one that fires or is resolved
    gpu_instance: int | None = None  # set if it concerns that MIG instance alone
    job: str | None = None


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
    removed: bool = False
    """It has no figures, and is the last of a MIG instance that no longer exists."""

    @property
    def up(self) -> bool:
        return self.values.get("health/up") == 1


def tags_by_method(methods: Mapping[str, str]) -> dict[str, str]:
    """Each method, with the list of the tags that it gives."""
    return {
        method: ", ".join(sorted(tag for tag in methods if methods[tag] == method))
        for method in sorted(set(methods.values()))
    }

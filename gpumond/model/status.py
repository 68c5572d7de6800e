"""The present state of a machine's GPUs and jobs: what `gpumond status --json` prints."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from gpumond.model.health.job_status import JobStatus
from gpumond.model.parsing import from_fields
from gpumond.model.samples import Gpu, Incident, MigInstance, Owner, Process

STATUS_VERSION = 1

_FREE_BELOW_UTILIZATION = 5.0
_FREE_BELOW_MIB = 256.0  # less than any CUDA context, which a container may hide from the list


@dataclass(frozen=True)
class ProcessIdentity:
    """What distinguishes a process from a later one with the same PID."""

    boot_id: str
    pid_namespace: int | None
    start_ticks: int | None


@dataclass(frozen=True)
class DaemonStatus:
    pid: int
    identity: ProcessIdentity
    embedded: bool  # a GPUMonitor inside someone's program
    logdir: str
    interval_s: float
    logging: bool = True  # false while samples cannot be written
    metrics_url: str | None = None


@dataclass(frozen=True)
class GpuStatus:
    gpu: Gpu
    wall_time: float
    values: Mapping[str, float]
    methods: Mapping[str, str]
    unavailable: Mapping[str, str]
    processes: Sequence[Process] | None
    history: Mapping[str, Sequence[float | None]]

    @property
    def up(self) -> bool:
        return self.values.get("health/up") == 1

    @property
    def free(self) -> bool:
        """Whether it answers, is not divided into instances, and is seen to have no computation."""
        unmeasured = 0.0 if self.gpu.instance else math.inf  # without GPM, an instance has none
        processes = self.processes or ()
        drawing_mib = sum(process.memory_mib or 0 for process in processes)
        return (
            self.up
            and (self.gpu.instance is not None or not self.gpu.mig)
            and not any(process.compute for process in processes)
            and (self.processes is not None or "memory_used" in self.values)
            and self.values.get("utilization", unmeasured) < _FREE_BELOW_UTILIZATION
            and self.values.get("memory_used", 0) - drawing_mib < _FREE_BELOW_MIB
        )


@dataclass(frozen=True)
class Status:
    host: str
    wall_time: float
    source: str | None
    daemon: DaemonStatus | None  # None in a direct reading
    gpus: Sequence[GpuStatus]
    incidents: Sequence[Incident]
    faults: Sequence[str]
    alerts: Sequence[Incident] = field(default_factory=list)  # those that are firing
    jobs: Sequence[JobStatus] = field(default_factory=list)  # those that are running
    version: int = STATUS_VERSION

    def to_json(self) -> str:
        return json.dumps(self, default=vars)

    def to_public_json(self, indent: int | None = None) -> str:
        """Without the daemon's `identity`, which only `stop` needs."""
        daemon = self.daemon and {k: v for k, v in vars(self.daemon).items() if k != "identity"}
        return json.dumps(vars(self) | {"daemon": daemon}, default=vars, indent=indent)

    @classmethod
    def from_json(cls, text: str | bytes) -> "Status":
        """Raises ValueError. Keys that a later version has added are ignored."""
        try:
            data = json.loads(text)
            return from_fields(
                cls,
                data,
                wall_time=float(data["wall_time"]),
                daemon=data["daemon"] and _daemon_status(data["daemon"]),
                gpus=[_gpu_status(gpu) for gpu in data["gpus"]],
                incidents=[from_fields(Incident, incident) for incident in data["incidents"]],
                alerts=[from_fields(Incident, alert) for alert in data.get("alerts", ())],
                jobs=[JobStatus.from_data(job) for job in data.get("jobs", ())],
            )
        except (KeyError, TypeError, AttributeError, RecursionError) as error:
            raise ValueError(f"not a status: {error!r}") from error


def _daemon_status(data: dict[str, Any]) -> DaemonStatus:
    identity = from_fields(ProcessIdentity, data["identity"])
    return from_fields(DaemonStatus, data, pid=int(data["pid"]), identity=identity)


def _gpu_status(data: dict[str, Any]) -> GpuStatus:
    processes = data["processes"] and [
        from_fields(Process, process, owner=from_fields(Owner, process["owner"]))
        for process in data["processes"]
    ]
    instance = data["gpu"].get("instance")
    gpu = from_fields(Gpu, data["gpu"], instance=instance and from_fields(MigInstance, instance))
    return from_fields(GpuStatus, data, gpu=gpu, processes=processes)

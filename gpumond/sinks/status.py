"""The sink that keeps each GPU's latest values, for `gpumond status`."""

import threading
from collections import deque

from gpumond.model.alerts import FIRING, RESOLVED
from gpumond.model.samples import GpuKey, Incident, Process, Sample
from gpumond.model.status import GpuStatus

_HISTORY_TAGS = ("utilization", "memory_used")
_HISTORY_LENGTH = 30
_INCIDENTS_KEPT = 20


class _GpuState:
    def __init__(self, sample: Sample) -> None:
        self.sample = sample
        self.values: dict[str, float] = {}
        self.processes: tuple[Process, ...] | None = None
        self.history = {tag: deque[float | None](maxlen=_HISTORY_LENGTH) for tag in _HISTORY_TAGS}

    def update(self, sample: Sample) -> None:
        """Keeps the last value of a tag that is read only every few intervals."""
        self.sample = sample
        self.values = {tag: v for tag, v in self.values.items() if tag in sample.methods}
        self.values.update(sample.values)
        if sample.processes is not None or not sample.up or "processes" in sample.unavailable:
            self.processes = sample.processes
        for tag, history in self.history.items():
            history.append(round(sample.values[tag]) if tag in sample.values else None)

    def status(self) -> GpuStatus:
        sample = self.sample
        assert sample.gpu
        history = {tag: list(values) for tag, values in self.history.items()}
        return GpuStatus(
            sample.gpu,
            sample.wall_time,
            self.values,
            sample.methods,
            sample.unavailable,
            self.processes,
            history,
        )


class StatusSink:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._gpus: dict[GpuKey, _GpuState] = {}
        self._incidents: deque[Incident] = deque(maxlen=_INCIDENTS_KEPT)
        self._alerts: dict[object, Incident] = {}

    def write(self, sample: Sample) -> None:
        if sample.gpu is None:
            return
        key = sample.gpu.key
        with self._lock:
            if key not in self._gpus:
                self._gpus[key] = _GpuState(sample)
            self._gpus[key].update(sample)
            for incident in sample.incidents:
                self._note(key, incident)
            if sample.removed:
                del self._gpus[key]

    def announce(self, incident: Incident) -> None:
        with self._lock:
            self._note(None, incident)

    def close(self, timeout_s: float) -> None:
        """There is nothing to flush."""

    def read(self) -> tuple[list[GpuStatus], list[Incident], list[Incident]]:
        """The GPUs, the latest incidents, and the alerts that are firing."""
        with self._lock:
            gpus = sorted((state.status() for state in self._gpus.values()), key=_order)
            return gpus, list(self._incidents), list(self._alerts.values())

    def _note(self, gpu: GpuKey | None, incident: Incident) -> None:
        self._incidents.append(incident)
        key = (gpu, incident.job, incident.alert, incident.code)
        if incident.kind == FIRING:
            self._alerts[key] = incident
        elif incident.kind == RESOLVED:
            del self._alerts[key]


def _order(status: GpuStatus) -> list[int]:
    """Each card, and then its instances."""
    return [number for number in status.gpu.place if number is not None]

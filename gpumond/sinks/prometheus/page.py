"""The page that Prometheus scrapes."""

import re
from collections.abc import Iterable, Mapping

from prometheus_client import Metric, generate_latest
from prometheus_client.registry import Collector

from gpumond.model.health.job_status import JobStatus
from gpumond.model.metrics import prometheus as names
from gpumond.model.metrics.prometheus import PromMetric
from gpumond.model.printing.text import printable
from gpumond.model.samples import Gpu, GpuKey
from gpumond.model.status import GpuStatus, Status
from gpumond.model.version import __version__
from gpumond.sinks.prometheus.figures import Figures, GpuTotals, gpu_figures
from gpumond.sinks.prometheus.owners import usage_by_owner

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

Labels = dict[str, str]

_COMPUTE_SLICES = re.compile(r"^[0-9]+c\.")  # of a profile such as 1c.3g.40gb


class _PageCollector(Collector):
    """The metrics of one scrape. A metric that has no value on any GPU is left out."""

    def __init__(self) -> None:
        self._families: dict[str, Metric] = {}

    def add(self, metric: PromMetric, labels: Labels, value: float) -> None:
        if metric.name not in self._families:
            family = metric.name.removesuffix("_total")
            self._families[metric.name] = Metric(family, f"{metric.meaning}.", metric.type)
        self._families[metric.name].add_sample(metric.name, labels, value * metric.scale)

    def add_all(self, table: Iterable[PromMetric], labels: Labels, figures: Figures) -> None:
        for metric in table:
            if metric.figure in figures:
                self.add(metric, labels, figures[metric.figure])

    def collect(self) -> Iterable[Metric]:
        return self._families.values()


def render(status: Status, totals: Mapping[GpuKey, GpuTotals], dcgm_names: bool) -> bytes:
    page = _PageCollector()
    _add_daemon(page, status)
    dcgm_places = set()  # DCGM has one series for all compute instances of a GPU instance
    for gpu in status.gpus:
        own = totals.get(gpu.gpu.key, GpuTotals())
        figures = gpu_figures(gpu, own.figures)
        _add_gpu(page, gpu, figures, own.xid_times)
        _add_owners(page, gpu, status)
        if dcgm_names and gpu.gpu.place[:2] not in dcgm_places:
            dcgm_places.add(gpu.gpu.place[:2])
            page.add_all(names.DCGM_SERIES, _dcgm_labels(gpu.gpu, status.host), figures)
    for job in status.jobs:
        _add_job(page, job)
    return generate_latest(page)


def _add_daemon(page: _PageCollector, status: Status) -> None:
    about = _labels(version=__version__, host=status.host, source=status.source)
    page.add(names.DAEMON_INFO, about, 1)
    page.add(names.GPUS, {}, sum(each.gpu.instance is None for each in status.gpus))
    page.add(names.FAULTS, {}, len(status.faults))
    if status.daemon:
        page.add(names.LOGGING, {}, status.daemon.logging)


def _add_gpu(
    page: _PageCollector, status: GpuStatus, figures: Figures, xid_times: Mapping[int, float]
) -> None:
    gpu = status.gpu
    labels = _gpu_labels(gpu)
    page.add_all(names.GPU_SERIES, labels, figures)
    for code, wall_time in xid_times.items():
        page.add(names.XID_TIME, labels | {"code": str(code)}, wall_time)
    if status.up:
        mig = str(gpu.mig).lower()
        info = _labels(name=gpu.name, pci_bus_id=gpu.pci_bus_id, driver=gpu.driver, mig=mig)
        page.add(names.GPU_INFO, labels | info, 1)


def _add_owners(page: _PageCollector, device: GpuStatus, status: Status) -> None:
    """A process counts on its MIG instance and not on the card too, so that sums stay right."""
    gpu, processes = device.gpu, device.processes if device.up else None
    if processes and gpu.mig and not gpu.instance:
        parts = (each for each in status.gpus if each.gpu.instance and each.gpu.index == gpu.index)
        counted = {process.pid for part in parts for process in part.processes or ()}
        processes = [process for process in processes if process.pid not in counted]
    for owner, usage in usage_by_owner(processes or ()).items():
        page.add_all(names.OWNER_SERIES, _gpu_labels(gpu) | _labels(**owner._asdict()), usage)


def _add_job(page: _PageCollector, job: JobStatus) -> None:
    """Prometheus puts `job` on the target, so the label has another name."""
    figures = {
        "step": job.step,
        "step_ms": job.step_ms,
        "data_ms": job.data_ms,
        "quiet_s": job.quiet_s,
        "hung": job.state == "hung",
        "waiting": job.state == "waiting",
    }
    known = {name: value for name, value in figures.items() if value is not None}
    page.add_all(names.JOB_SERIES, _labels(job_name=job.name, user=job.user), known)


def _gpu_labels(gpu: Gpu) -> Labels:
    labels = _labels(gpu=str(gpu.index), uuid=gpu.uuid)
    if instance := gpu.instance:
        labels |= _labels(mig_instance=gpu.label.rpartition(" ")[2], mig_profile=instance.profile)
    return labels


def _dcgm_labels(gpu: Gpu, host: str) -> Labels:
    """dcgm-exporter has spelt the host's label both ways, and dashboards follow either."""
    labels = _labels(
        gpu=str(gpu.index),
        UUID=gpu.uuid,
        pci_bus_id=gpu.pci_bus_id,
        device=f"nvidia{gpu.index}",
        modelName=gpu.name,
        Hostname=host,
        hostname=host,
        DCGM_FI_DRIVER_VERSION=gpu.driver,
    )
    if instance := gpu.instance:  # it goes by its card's UUID and name
        labels |= _labels(
            UUID=instance.card_uuid,
            modelName=(gpu.name or "").rpartition(" MIG ")[0],
            GPU_I_PROFILE=_COMPUTE_SLICES.sub("", instance.profile),
            GPU_I_ID=str(instance.gpu_instance),
        )
    return labels


def _labels(**values: str | None) -> Labels:
    return {name: printable(value) for name, value in values.items() if value}

"""The page that Prometheus scrapes."""

from collections.abc import Iterable, Mapping

from prometheus_client import Metric, generate_latest
from prometheus_client.registry import Collector

from gpumond.model import prometheus as names
from gpumond.model.prometheus import PromMetric
from gpumond.model.samples import Gpu
from gpumond.model.status import GpuStatus, Status
from gpumond.model.text import printable
from gpumond.model.version import __version__
from gpumond.sinks.prometheus.figures import Figures, GpuTotals, gpu_figures
from gpumond.sinks.prometheus.owners import usage_by_owner

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

Labels = dict[str, str]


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


def render(status: Status, totals: Mapping[int, GpuTotals], dcgm_names: bool) -> bytes:
    page = _PageCollector()
    _add_daemon(page, status)
    for gpu in status.gpus:
        own = totals.get(gpu.gpu.index, GpuTotals())
        figures = gpu_figures(gpu, own.figures)
        _add_gpu(page, gpu, figures, own.xid_times)
        if dcgm_names:
            page.add_all(names.DCGM_SERIES, _dcgm_labels(gpu.gpu, status.host), figures)
    return generate_latest(page)


def _add_daemon(page: _PageCollector, status: Status) -> None:
    about = _labels(version=__version__, host=status.host, source=status.source)
    page.add(names.DAEMON_INFO, about, 1)
    page.add(names.GPUS, {}, len(status.gpus))
    page.add(names.FAULTS, {}, len(status.faults))
    if status.daemon:
        page.add(names.LOGGING, {}, status.daemon.logging)


def _add_gpu(
    page: _PageCollector, status: GpuStatus, figures: Figures, xid_times: Mapping[int, float]
) -> None:
    gpu = status.gpu
    labels = _labels(gpu=str(gpu.index), uuid=gpu.uuid)
    page.add_all(names.GPU_SERIES, labels, figures)
    for code, wall_time in xid_times.items():
        page.add(names.XID_TIME, labels | {"code": str(code)}, wall_time)
    if status.up:
        mig = str(gpu.mig).lower()
        info = _labels(name=gpu.name, pci_bus_id=gpu.pci_bus_id, driver=gpu.driver, mig=mig)
        page.add(names.GPU_INFO, labels | info, 1)
        for owner, usage in usage_by_owner(status.processes or ()).items():
            page.add_all(names.OWNER_SERIES, labels | _labels(**owner._asdict()), usage)


def _dcgm_labels(gpu: Gpu, host: str) -> Labels:
    """dcgm-exporter has spelt the host's label both ways, and dashboards follow either."""
    return _labels(
        gpu=str(gpu.index),
        UUID=gpu.uuid,
        pci_bus_id=gpu.pci_bus_id,
        device=f"nvidia{gpu.index}",
        modelName=gpu.name,
        Hostname=host,
        hostname=host,
    )


def _labels(**values: str | None) -> Labels:
    return {name: printable(value) for name, value in values.items() if value}

"""The values served for a GPU: gauges from its latest sample, and counters over all samples."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from gpumond.model.metrics.catalogue import GPU_METRICS, MEAN
from gpumond.model.metrics.prometheus import (
    FREE_MIB,
    GPU_SERIES,
    LAST_XID,
    OBSERVED_S,
    SAMPLE_TIME,
    sum_of,
)
from gpumond.model.samples import Sample
from gpumond.model.status import GpuStatus

Figures = Mapping[str, float]

_SERVED = {series.figure for series in GPU_SERIES}
_SUMMED = {sum_of(metric.tag): metric for metric in GPU_METRICS if sum_of(metric.tag) in _SERVED}
_XID_FIGURES = (sum_of("health/xid"), LAST_XID)


@dataclass(frozen=True)
class GpuTotals:
    """One GPU's counters since the daemon started."""

    figures: Figures = field(default_factory=dict)
    xid_times: Mapping[int, float] = field(default_factory=dict)  # when each code last occurred


def accumulated(totals: GpuTotals, sample: Sample) -> GpuTotals:
    """A new value, so that a scrape on another thread never sees half a sample."""
    values, figures, xid_times = sample.values, dict(totals.figures), dict(totals.xid_times)
    for figure, metric in _SUMMED.items():
        if metric.tag in values:
            weight = sample.span_s if metric.kind is MEAN else 1.0
            figures[figure] = figures.get(figure, 0.0) + weight * values[metric.tag]
    if "utilization" in values:
        figures[OBSERVED_S] = figures.get(OBSERVED_S, 0.0) + sample.span_s
    for incident in sample.incidents:
        if incident.kind == "xid" and incident.code is not None:
            figures[LAST_XID], xid_times[incident.code] = incident.code, incident.wall_time
    return GpuTotals(figures, xid_times)


def gpu_figures(gpu: GpuStatus, totals: Figures) -> Figures:
    """A GPU that is down keeps only its Xids, since the last one often explains why."""
    xids = {figure: totals[figure] for figure in _XID_FIGURES} if LAST_XID in totals else {}
    if not gpu.up:
        return {"health/up": 0.0, **xids}
    values = gpu.values
    figures = {**values, **_measured_totals(totals, values), SAMPLE_TIME: gpu.wall_time}
    if "memory/total_mib" in values and "memory_used" in values:
        taken_mib = values["memory_used"] + values.get("memory/reserved_mib", 0.0)
        figures[FREE_MIB] = max(values["memory/total_mib"] - taken_mib, 0.0)
    if gpu.processes is not None:
        figures["processes/count"] = len(gpu.processes)
    if "health/xid" in values:
        figures[LAST_XID] = 0.0
    return figures | xids


def _measured_totals(totals: Figures, values: Figures) -> Figures:
    """Only the counters still being measured. A frozen one would read as a rate of 0."""
    tags = {figure: metric.tag for figure, metric in _SUMMED.items()} | {OBSERVED_S: "utilization"}
    return {figure: total for figure, total in totals.items() if tags.get(figure) in values}

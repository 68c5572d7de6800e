"""The figures of each GPU, and of who used them. Their fields are keys of the JSON."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gpumond.model.parsing import from_fields
from gpumond.report.analyse.account import Account
from gpumond.report.analyse.hardware import THROTTLED, Hardware
from gpumond.report.analyse.usage import SHARING_RULE, GpuTime


@dataclass(frozen=True)
class IncidentFigures:
    kind: str
    code: int | None
    count: int
    wall_time: float  # of the first
    message: str


@dataclass(frozen=True)
class GpuFigures:
    label: str
    host: str
    index: int | None
    uuid: str | None
    name: str | None
    source: str | None
    ranks: Sequence[int]
    watched_s: float
    down_s: float
    during: str  # what the means are of: "training" or "all"
    utilization: float | None
    sm_activity: float | None
    tensor_activity: float | None
    watts: float | None
    throttled_percent: Mapping[str, float | None]
    peak_memory_mib: float | None
    total_memory_mib: float | None
    peak_celsius: float | None
    energy_joules: float | None
    incidents: Sequence[IncidentFigures]


@dataclass(frozen=True)
class UsageRow:
    name: str
    busy_gpu_hours: float | None
    idle_gpu_hours: float | None
    unknown_gpu_hours: float
    kwh: float | None
    busy_percent: float | None
    forgotten_gpu_hours: float | None  # a part of the idle ones
    forgotten_gib_hours: float | None


@dataclass(frozen=True)
class Usage:
    by: str
    began: float
    ended: float
    rule: str
    accounts: Sequence[UsageRow]
    total: UsageRow


def gpu_figures(gpu: Hardware) -> GpuFigures:
    header, sums, peaks = gpu.header, gpu.in_scope, gpu.peaks
    memories = [peaks[tag] for tag in ("memory_used", "memory_used/peak") if tag in peaks]
    return GpuFigures(
        label=gpu.name,
        host=header.host,
        index=header.gpu_index,
        uuid=header.gpu_uuid,
        name=header.gpu_name,
        source=header.source,
        ranks=gpu.ranks,
        watched_s=gpu.whole.span_s,
        down_s=gpu.down_s,
        during="training" if sums is gpu.training else "all",
        utilization=sums.mean("utilization"),
        sm_activity=sums.mean("utilization/sm"),
        tensor_activity=sums.mean("utilization/tensor"),
        watts=sums.mean("power/watts"),
        throttled_percent={cause: sums.mean(tag) for cause, tag in THROTTLED.items()},
        peak_memory_mib=max(memories, default=None),
        total_memory_mib=peaks.get("memory/total_mib"),
        peak_celsius=peaks.get("temperature/celsius"),
        energy_joules=gpu.whole.integral("power/watts"),
        incidents=[from_fields(IncidentFigures, vars(each)) for each in gpu.incidents.values()],
    )


def usage_figures(account: Account) -> Usage | None:
    periods = [gpu.period for gpu in account.gpus if gpu.whole.span_s]
    if account.by is None or not periods:
        return None
    total, rows = GpuTime(), list(account.usage.items())
    for _, use in rows:
        total.add(use)
        if use.joules is not None and not use.span_s:  # a card whose MIG instances have the time
            total.joules = (total.joules or 0.0) + use.joules
    if account.by != "gpu":
        rows.sort(key=lambda row: -row[1].span_s)
    return Usage(
        by=account.by,
        began=min(period.since for period in periods),
        ended=max(period.until for period in periods),
        rule=SHARING_RULE,
        accounts=[_row(name, use) for name, use in rows],
        total=_row("total", total),
    )


def _row(name: str, use: GpuTime) -> UsageRow:
    busy, idle = (None if s is None else s / 3600 for s in (use.busy_s, use.idle_s))
    kwh = None if use.joules is None else use.joules / 3.6e6
    busy_percent = None if use.busy_share is None else 100 * use.busy_share
    held = use.forgotten_s / 3600, use.forgotten_mib_s / 1024 / 3600
    forgotten = (None, None) if use.idle_s is None else held
    return UsageRow(name, busy, idle, use.unknown_s / 3600, kwh, busy_percent, *forgotten)

"""What each alert looks for in one sample of a GPU."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from gpumond.daemon.settings import DaemonSettings
from gpumond.model.printing.units import MIB, duration, whole
from gpumond.model.samples import Process, Sample
from gpumond.model.xid import explain_xid

Problems = Mapping[int | None, str] | None
"""A message for each problem, keyed by its Xid code or None. None if the sample cannot tell."""


@dataclass(frozen=True)
class AlertRule:
    find: Callable[[Sample, DaemonSettings], Problems]
    resolved: str  # the message, in which {} is the Xid code
    fires_at_once: bool = False
    """Its problem is never transient, so the hold time applies only to resolving it."""


def _gpu_lost(sample: Sample, settings: DaemonSettings) -> Problems:
    is_instance = sample.gpu and sample.gpu.instance  # lost with its card, whose alert is enough
    if is_instance or "health/up" not in sample.values:
        return None
    if sample.up:
        return {}
    cause = next(iter(sample.unavailable.values()), "it gives no figures")
    return {None: f"is out of service: {cause}."}


def _xid(sample: Sample, settings: DaemonSettings) -> Problems:
    problems: dict[int | None, str] = {
        incident.code: f"reports {explain_xid(incident.code)}"
        for incident in sample.incidents
        if incident.code is not None and incident.code not in settings.alert_ignored_xids
    }
    return problems if problems or "health/xid" in sample.values else None


def _ecc(sample: Sample, settings: DaemonSettings) -> Problems:
    errors = sample.values.get("ecc/uncorrected_errors")
    if errors:
        return {None: f"has uncorrectable memory errors ({errors:.0f}). Reset it."}
    if sample.values.get("ecc/remap_failed"):  # unlike the count, this survives a reset
        return {None: "has bad memory that it cannot replace. Have it checked."}
    return None if errors is None else {}


def _thermal(sample: Sample, settings: DaemonSettings) -> Problems:
    percent = sample.values.get("throttled/thermal_percent")
    if percent is None:
        return None
    if not percent or percent < settings.alert_thermal_percent:
        return {}
    celsius = sample.values.get("temperature/celsius")
    at = "" if celsius is None else f", at {whole(celsius)} C"
    return {None: f"is slowed by heat {whole(percent)}% of the time{at}. Check its cooling."}


def _memory_full(sample: Sample, settings: DaemonSettings) -> Problems:
    values = sample.values
    usable_mib = values.get("memory/total_mib", 0) - values.get("memory/reserved_mib", 0)
    used_mib = values.get("memory_used")
    if used_mib is None or usable_mib <= 0:
        return None
    if 100 * used_mib < settings.alert_memory_percent * usable_mib:
        return {}
    return {
        None: f"is nearly out of memory: {whole(used_mib)} of {whole(usable_mib)} MiB are in use."
    }


def _memory_idle(sample: Sample, settings: DaemonSettings) -> Problems:
    if sample.processes is None:
        return None
    computing = [process for process in sample.processes if process.compute]
    idle = [process for process in computing if (process.idle_s or 0) >= settings.alert_idle_s]
    if _memory_mib(idle) * MIB >= settings.alert_idle_bytes:
        return {None: _describe_idle(idle)}
    perhaps_idle = idle + [process for process in computing if process.idle_s is None]
    return None if _memory_mib(perhaps_idle) * MIB >= settings.alert_idle_bytes else {}


def _describe_idle(idle: list[Process]) -> str:
    largest = max(idle, key=lambda process: process.memory_mib or 0)
    others = f", and {len(idle) - 1} more" if len(idle) > 1 else ""
    idle_for = duration(min(process.idle_s or 0 for process in idle), rough=True)
    holders = f"{largest.owner}, PID {largest.pid}{others}"
    return f"has {whole(_memory_mib(idle))} MiB held idle for {idle_for} by {holders}."


def _memory_mib(processes: list[Process]) -> float:
    return sum(process.memory_mib or 0 for process in processes)


RULES = {
    "gpu_lost": AlertRule(_gpu_lost, "is back."),
    "xid": AlertRule(_xid, "has not repeated Xid {}.", fires_at_once=True),
    "ecc": AlertRule(_ecc, "counts no uncorrectable memory errors now.", fires_at_once=True),
    "thermal": AlertRule(_thermal, "has cooled down."),
    "memory_full": AlertRule(_memory_full, "has memory to spare again."),
    "memory_idle": AlertRule(_memory_idle, "no longer has memory held idle.", fires_at_once=True),
}

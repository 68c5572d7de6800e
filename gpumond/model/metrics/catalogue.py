"""Every figure that the daemon logs. Outputs and docs/metrics.md derive from these rows."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum


class MetricKind(Enum):
    """How a value summarizes its interval."""

    MEAN = "mean"
    PEAK = "peak"
    END = "end value"
    TOTAL = "total"


@dataclass(frozen=True)
class Metric:
    tag: str
    unit: str
    kind: MetricKind
    meaning: str
    highest: float = math.inf
    """A reading above this, or below zero, is impossible."""


MEAN, PEAK, END, TOTAL = MetricKind

FIRST_SCREEN = "0_overview/"
"""The group of copies that TensorBoard opens on, since it sorts groups by name."""

PROCESS_SLOTS = 8
"""How many of a GPU's processes get charts, which bounds the tags. The records list them all."""

# fmt: off
GPU_METRICS = (
    Metric("utilization", "%", MEAN, "Time in which a kernel ran, however small", 100),
    Metric("utilization/sm", "%", MEAN, "Streaming multiprocessors (SMs) with work to do", 100),
    Metric("utilization/occupancy", "%", MEAN, "Warps resident, of the most that fit", 100),
    Metric("utilization/tensor", "%", MEAN, "Tensor cores in use", 100),
    Metric("utilization/dram", "%", MEAN, "Memory bandwidth in use", 100),
    Metric("utilization/memory", "%", MEAN, "Time in which memory was read or written", 100),
    Metric("utilization/encoder", "%", MEAN, "Video encoder in use", 100),
    Metric("utilization/decoder", "%", MEAN, "Video decoder in use", 100),
    Metric("memory_used", "MiB", END, "Memory in use, as nvidia-smi counts it", 2**24),
    Metric("memory_used/peak", "MiB", PEAK, "The most memory seen in use", 2**24),
    Metric("memory/total_mib", "MiB", END, "Memory on the card", 2**24),
    Metric("memory/reserved_mib", "MiB", END, "Memory that the driver keeps for itself", 2**24),
    Metric("power/watts", "W", MEAN, "Power drawn", 5000),
    Metric("power/limit_watts", "W", END, "The power limit in force", 5000),
    Metric("energy/joules", "J", TOTAL, "Energy used: mean power times the interval's length"),
    Metric("temperature/celsius", "°C", END, "GPU temperature", 150),
    Metric("temperature/memory_celsius", "°C", END, "Memory temperature", 150),
    Metric("fan/percent", "%", END, "Intended fan speed; it can pass full speed", 250),
    Metric("clocks/sm_mhz", "MHz", END, "SM clock", 10_000),
    Metric("clocks/memory_mhz", "MHz", END, "Memory clock", 50_000),
    Metric("throttled/power_percent", "%", MEAN, "Time slowed to keep to the power limit", 100),
    Metric("throttled/thermal_percent", "%", MEAN, "Time slowed by heat", 100),
    Metric("throttled/hardware_percent", "%", MEAN, "Time slowed by a hardware brake", 100),
    Metric("pcie/tx_mib_per_s", "MiB/s", MEAN, "PCIe traffic out; without GPM, of 20 ms", 2**20),
    Metric("pcie/rx_mib_per_s", "MiB/s", MEAN, "PCIe traffic in; without GPM, of 20 ms", 2**20),
    Metric("pcie/generation", "generation", END, "PCIe link speed; it falls when idle", 15),
    Metric("pcie/lanes", "lanes", END, "PCIe link width", 64),
    Metric("pcie/replays", "count", END, "PCIe packets sent again since the driver loaded"),
    Metric("nvlink/tx_mib_per_s", "MiB/s", MEAN, "NVLink traffic from the GPU", 2**24),
    Metric("nvlink/rx_mib_per_s", "MiB/s", MEAN, "NVLink traffic to the GPU", 2**24),
    Metric("ecc/corrected_errors", "count", END, "Memory errors mended since the driver loaded"),
    Metric("ecc/uncorrected_errors", "count", END, "Memory errors not mended since driver load"),
    Metric("ecc/remapped_rows", "count", END, "Memory rows replaced by spares, ever"),
    Metric("ecc/remapped_corrected", "count", END, "Rows replaced for errors that were mended"),
    Metric("ecc/remapped_uncorrected", "count", END, "Rows replaced for errors not mended"),
    Metric("ecc/remap_pending", "1 or 0", END, "A row waits for a GPU reset to be replaced", 1),
    Metric("ecc/remap_failed", "1 or 0", END, "A bad row could not be replaced", 1),
    Metric("processes/count", "count", END, "Processes on the GPU"),
    Metric("health/up", "1 or 0", END, "The GPU answered", 1),
    Metric("health/xid", "count", TOTAL, "Xid errors"),
    Metric("health/dropped_readings", "count", TOTAL, "Impossible readings left out, if any"),
)

SLOT_METRICS = (
    Metric("process_memory_mib/slot_N", "MiB", END, "GPU memory of the process in slot N"),
    Metric("process_utilization/slot_N", "%", MEAN, "Time in which its kernels ran"),
)

HOST_METRICS = (
    Metric("cpu/percent", "%", MEAN, "CPU in use, over all cores"),
    Metric("cpu/iowait_percent", "%", MEAN, "CPU idle while waiting for a disk"),
    Metric("ram/used_mib", "MiB", END, "RAM that is not available to programs"),
    Metric("ram/total_mib", "MiB", END, "RAM in the machine"),
    Metric("disk/read_mib_per_s", "MiB/s", MEAN, "Reads from local disks"),
    Metric("disk/write_mib_per_s", "MiB/s", MEAN, "Writes to local disks"),
    Metric("network/rx_mib_per_s", "MiB/s", MEAN, "Traffic received"),
    Metric("network/tx_mib_per_s", "MiB/s", MEAN, "Traffic sent"),
    Metric("rdma/rx_mib_per_s", "MiB/s", MEAN, "InfiniBand and RoCE traffic received"),
    Metric("rdma/tx_mib_per_s", "MiB/s", MEAN, "InfiniBand and RoCE traffic sent"),
    Metric("daemon/cpu_ms_per_s", "ms/s", MEAN, "CPU time of the daemon and its children"),
    Metric("daemon/rss_mib", "MiB", END, "Resident memory of the daemon and its children"),
    Metric("daemon/sampling_ms", "ms", PEAK, "Time that one GPU's sample spent in the driver"),
)
# fmt: on


def slot_tag(metric: Metric, slot: int) -> str:
    return metric.tag.removesuffix("N") + str(slot)


METRICS = {metric.tag: metric for metric in (*GPU_METRICS, *HOST_METRICS)} | {
    slot_tag(metric, slot): metric for metric in SLOT_METRICS for slot in range(PROCESS_SLOTS)
}


def only(values: Mapping[str, float], *kinds: MetricKind) -> dict[str, float]:
    return {tag: value for tag, value in values.items() if METRICS[tag].kind in kinds}


_COPIES = {
    f"{FIRST_SCREEN}gpu_utilization": "utilization",
    f"{FIRST_SCREEN}memory_mib": "memory_used/peak",
}


def with_first_screen(values: Mapping[str, float]) -> dict[str, float]:
    return {**values, **{copy: values[tag] for copy, tag in _COPIES.items() if tag in values}}


def describe(tag: str) -> str:
    metric = METRICS[_COPIES.get(tag, tag)]
    return f"{metric.meaning}. Unit: {metric.unit}; the interval's {metric.kind.value}."

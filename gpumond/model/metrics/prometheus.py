"""Every name that Prometheus is given. The exporter and docs/metrics.md derive from these rows."""

from dataclasses import dataclass

from gpumond.model.metrics.catalogue import END, METRICS
from gpumond.model.printing.units import MIB

_TO_BASE_UNIT = {"%": 0.01, "MiB": MIB, "MiB/s": MIB, "MHz": 1e6}
_OBSERVED = "Time in which utilization was measured: the whole of which busy seconds are a part"

# Values of a GPU that are not tags in the catalogue.
FREE_MIB, OBSERVED_S, SAMPLE_TIME, LAST_XID = "free_mib", "observed_s", "sample_time", "last_xid"


def sum_of(tag: str) -> str:
    """The figure for a tag's sum since the daemon started. A mean is summed times its seconds."""
    return f"sum of {tag}"


@dataclass(frozen=True)
class PromMetric:
    """A Prometheus metric. Its value is a GPU's, owner's or job's `figure`, times `scale`."""

    name: str
    meaning: str
    figure: str = ""
    scale: float = 1.0
    type: str = "gauge"


def _gpu(name: str, meaning: str, figure: str, scale: float = 1, kind: str = "gauge") -> PromMetric:
    return PromMetric(f"gpumond_gpu_{name}", meaning, figure, scale, kind)


def _latest(name: str, tag: str) -> PromMetric:
    metric = METRICS[tag]
    scale = _TO_BASE_UNIT.get(metric.unit, 1.0)
    span = "" if metric.kind is END else f" (the last interval's {metric.kind.value})"
    kind = "counter" if name.endswith("_total") else "gauge"
    return _gpu(name, metric.meaning + span, tag, scale, kind)


def _summed(name: str, tag: str, meaning: str = "") -> PromMetric:
    metric = METRICS[tag]
    scale = _TO_BASE_UNIT.get(metric.unit, 1.0)
    return _gpu(name, meaning or metric.meaning, sum_of(tag), scale, "counter")


def _dcgm(name: str, key: str, meaning: str, scale: float = 1.0, kind: str = "gauge") -> PromMetric:
    return PromMetric(f"DCGM_FI_{name}", meaning, key, scale, kind)


GPU_SERIES = (
    _latest("up", "health/up"),
    _summed("busy_seconds_total", "utilization"),
    _gpu("observed_seconds_total", _OBSERVED, OBSERVED_S, kind="counter"),
    _summed("sm_active_seconds_total", "utilization/sm", "Time, weighted by the SMs at work"),
    _summed("energy_joules_total", "energy/joules", "Energy used"),
    _summed("power_throttled_seconds_total", "throttled/power_percent"),
    _summed("thermal_throttled_seconds_total", "throttled/thermal_percent"),
    _summed("hardware_throttled_seconds_total", "throttled/hardware_percent"),
    _summed("xid_errors_total", "health/xid"),
    _latest("pcie_replays_total", "pcie/replays"),
    _latest("ecc_corrected_errors_total", "ecc/corrected_errors"),
    _latest("ecc_uncorrected_errors_total", "ecc/uncorrected_errors"),
    _latest("utilization_ratio", "utilization"),
    _latest("sm_active_ratio", "utilization/sm"),
    _latest("sm_occupancy_ratio", "utilization/occupancy"),
    _latest("tensor_active_ratio", "utilization/tensor"),
    _latest("dram_active_ratio", "utilization/dram"),
    _latest("memory_active_ratio", "utilization/memory"),
    _latest("encoder_active_ratio", "utilization/encoder"),
    _latest("decoder_active_ratio", "utilization/decoder"),
    _latest("memory_used_bytes", "memory_used"),
    _latest("memory_peak_bytes", "memory_used/peak"),
    _latest("memory_total_bytes", "memory/total_mib"),
    _latest("memory_reserved_bytes", "memory/reserved_mib"),
    _gpu("memory_free_bytes", "Memory neither in use nor reserved", FREE_MIB, MIB),
    _latest("power_watts", "power/watts"),
    _latest("power_limit_watts", "power/limit_watts"),
    _latest("temperature_celsius", "temperature/celsius"),
    _latest("memory_temperature_celsius", "temperature/memory_celsius"),
    _latest("fan_speed_ratio", "fan/percent"),
    _latest("sm_clock_hertz", "clocks/sm_mhz"),
    _latest("memory_clock_hertz", "clocks/memory_mhz"),
    _latest("pcie_transmit_bytes_per_second", "pcie/tx_mib_per_s"),
    _latest("pcie_receive_bytes_per_second", "pcie/rx_mib_per_s"),
    _latest("pcie_generation", "pcie/generation"),
    _latest("pcie_lanes", "pcie/lanes"),
    _latest("nvlink_transmit_bytes_per_second", "nvlink/tx_mib_per_s"),
    _latest("nvlink_receive_bytes_per_second", "nvlink/rx_mib_per_s"),
    _latest("remapped_rows", "ecc/remapped_rows"),
    _latest("remapped_corrected_rows", "ecc/remapped_corrected"),
    _latest("remapped_uncorrected_rows", "ecc/remapped_uncorrected"),
    _latest("remap_pending", "ecc/remap_pending"),
    _latest("remap_failed", "ecc/remap_failed"),
    _latest("processes", "processes/count"),
    _gpu("last_xid_code", "The latest Xid error's code, or 0 for none", LAST_XID),
    _gpu("sample_timestamp_seconds", "When the last interval ended", SAMPLE_TIME),
)

GPU_INFO = PromMetric("gpumond_gpu_info", "1, with the labels name, pci_bus_id, driver and mig")
XID_TIME = _gpu("last_xid_timestamp_seconds", "When each Xid last came, with the label code", "")
DAEMON_INFO = PromMetric("gpumond_info", "1, with the labels version, host and source")
GPUS = PromMetric("gpumond_gpus", "Cards being watched, lost ones too; 0 while there is no driver")
LOGGING = PromMetric("gpumond_logging", "1, or 0 while the disk takes no samples")
FAULTS = PromMetric("gpumond_faults", "Faults that stand at present; gpumond status lists them")
OTHER_SERIES = (GPU_INFO, XID_TIME, DAEMON_INFO, GPUS, LOGGING, FAULTS)

OWNER_SERIES = (
    PromMetric("gpumond_owner_processes", "The owner's processes on the GPU", "processes"),
    PromMetric("gpumond_owner_memory_bytes", "GPU memory that they hold", "memory_mib", MIB),
    PromMetric(
        "gpumond_owner_utilization_ratio", "Time in which their kernels ran", "percent", 0.01
    ),
    PromMetric("gpumond_owner_idle_seconds", "For how long all of them have been idle", "idle_s"),
)

JOB_SERIES = (
    PromMetric("gpumond_job_step", "The training step under way", "step"),
    PromMetric("gpumond_job_step_seconds", "A recent step's time", "step_ms", 0.001),
    PromMetric("gpumond_job_data_wait_seconds", "A recent step's wait for data", "data_ms", 0.001),
    PromMetric("gpumond_job_quiet_seconds", "Time since the last progress", "quiet_s"),
    PromMetric("gpumond_job_hung", "1 while it hangs, else 0", "hung"),
    PromMetric("gpumond_job_waiting", "1 while it waits for ranks that log elsewhere", "waiting"),
)

# Four are counters. They go untyped, because prometheus-client would add _total to their names.
DCGM_SERIES = (
    _dcgm("DEV_GPU_UTIL", "utilization", "Time in which a kernel ran, in %"),
    _dcgm("DEV_MEM_COPY_UTIL", "utilization/memory", "Time spent on memory access, in %"),
    _dcgm("DEV_ENC_UTIL", "utilization/encoder", "Video encoder in use, in %"),
    _dcgm("DEV_DEC_UTIL", "utilization/decoder", "Video decoder in use, in %"),
    _dcgm("DEV_FB_USED", "memory_used", "Memory in use, in MiB"),
    _dcgm("DEV_FB_FREE", FREE_MIB, "Memory neither in use nor reserved, in MiB"),
    _dcgm("DEV_FB_RESERVED", "memory/reserved_mib", "Memory that the driver keeps, in MiB"),
    _dcgm("DEV_GPU_TEMP", "temperature/celsius", "GPU temperature, in °C"),
    _dcgm("DEV_MEMORY_TEMP", "temperature/memory_celsius", "Memory temperature, in °C"),
    _dcgm("DEV_POWER_USAGE", "power/watts", "Mean power, in W"),
    _dcgm(
        "DEV_TOTAL_ENERGY_CONSUMPTION",
        sum_of("energy/joules"),
        "Energy used since the daemon started, in mJ",
        1000,
        "untyped",
    ),
    _dcgm("DEV_SM_CLOCK", "clocks/sm_mhz", "SM clock, in MHz"),
    _dcgm("DEV_MEM_CLOCK", "clocks/memory_mhz", "Memory clock, in MHz"),
    _dcgm("DEV_XID_ERRORS", LAST_XID, "The latest Xid error's code, or 0 for none"),
    _dcgm("DEV_PCIE_REPLAY_COUNTER", "pcie/replays", "PCIe packets sent again", kind="untyped"),
    _dcgm(
        "DEV_CORRECTABLE_REMAPPED_ROWS",
        "ecc/remapped_corrected",
        "Rows replaced for errors that were mended",
        kind="untyped",
    ),
    _dcgm(
        "DEV_UNCORRECTABLE_REMAPPED_ROWS",
        "ecc/remapped_uncorrected",
        "Rows replaced for errors not mended",
        kind="untyped",
    ),
    _dcgm("DEV_ROW_REMAP_FAILURE", "ecc/remap_failed", "1 if a bad row could not be replaced"),
    _dcgm("PROF_GR_ENGINE_ACTIVE", "utilization", "Time in which a kernel ran, 0 to 1", 0.01),
    _dcgm("PROF_SM_ACTIVE", "utilization/sm", "SMs with work to do, 0 to 1", 0.01),
    _dcgm("PROF_PIPE_TENSOR_ACTIVE", "utilization/tensor", "Tensor cores in use, 0 to 1", 0.01),
    _dcgm("PROF_DRAM_ACTIVE", "utilization/dram", "Memory bandwidth in use, 0 to 1", 0.01),
    _dcgm("PROF_PCIE_TX_BYTES", "pcie/tx_mib_per_s", "PCIe traffic out, in bytes/s", MIB),
    _dcgm("PROF_PCIE_RX_BYTES", "pcie/rx_mib_per_s", "PCIe traffic in, in bytes/s", MIB),
)

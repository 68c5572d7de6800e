"""Which NVML call gives which tag, and how often it is made."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import pynvml as nvml

from gpumond.model.printing.units import MIB
from gpumond.sources.aggregation import POWER_CAPPED, Values, memory_in_use, throttling
from gpumond.sources.nvml.calls import NOT_SUPPORTED, Handle, field, first_known
from gpumond.sources.nvml.cumulative import Gpm, Rate, SampleBuffer
from gpumond.sources.schedule import SLOW_S
from gpumond.sources.source import SourceOptions

# NVML's own numbers, which old bindings have no names for.
_GPM_TAGS = {
    1: "utilization",
    2: "utilization/sm",
    3: "utilization/occupancy",
    5: "utilization/tensor",
    10: "utilization/dram",
    20: "pcie/tx_mib_per_s",
    21: "pcie/rx_mib_per_s",
    60: "nvlink/rx_mib_per_s",
    61: "nvlink/tx_mib_per_s",
}
_INSTANCE_GPM_TAGS = {n: tag for n, tag in _GPM_TAGS.items() if tag.startswith("utilization")}
_GPM_SHORTEST_S = 0.2
_POWER_SAMPLES, _UTILIZATION_SAMPLES = 0, 1
_POWER_CAPPED_NS, _MEMORY_CELSIUS, _NVLINK_TX_KIB, _NVLINK_RX_KIB = 74, 82, 138, 139
_ALL_LINKS = 0xFFFFFFFF
_CORRECTED, _UNCORRECTED, _SINCE_DRIVER_LOAD = 0, 1, 0


@dataclass(frozen=True)
class Meter:
    """One NVML query and its schedule. By default it is read once, at the end of each interval."""

    name: str
    read: Callable[[], Values]
    method: str = "one reading"
    poll_s: float = math.inf
    """Read it this often within the interval too; 0 is at every poll."""
    slow: bool = False
    """It is costly, so it is read at most once in SLOW_S."""
    cumulative: bool = False
    """It covers the time since its last read, so its first read only sets the start."""
    fallback_for: str | None = None
    """Read it only while no earlier meter gives this tag."""


def meters(gpu: Handle, options: SourceOptions) -> list[Meter]:
    """Where two meters give one tag, the earlier wins. Limits come before what they bound."""
    return [
        _slow("power/limit_watts", lambda: nvml.nvmlDeviceGetEnforcedPowerLimit(gpu) / 1000),
        *_whole_interval(gpu, options),
        _memory_meter(gpu),
        _polled("utilization", lambda: _utilization(gpu)),
        _polled("power", lambda: _power(gpu), fallback_for="power/watts"),
        _polled("throttling", lambda: throttling(_clock_event_reasons(gpu))),
        _polled("video engines", lambda: _video_engines(gpu)),
        _one("temperature/celsius", lambda: _temperature(gpu)),
        _one("temperature/memory_celsius", lambda: _memory_temperature(gpu)),
        _one("clocks/sm_mhz", lambda: nvml.nvmlDeviceGetClockInfo(gpu, nvml.NVML_CLOCK_SM)),
        _one("clocks/memory_mhz", lambda: nvml.nvmlDeviceGetClockInfo(gpu, nvml.NVML_CLOCK_MEM)),
        _slow("fan/percent", lambda: nvml.nvmlDeviceGetFanSpeed(gpu)),
        _slow("pcie/generation", lambda: nvml.nvmlDeviceGetCurrPcieLinkGeneration(gpu)),
        _slow("pcie/lanes", lambda: nvml.nvmlDeviceGetCurrPcieLinkWidth(gpu)),
        _slow("pcie/replays", lambda: nvml.nvmlDeviceGetPcieReplayCounter(gpu)),
        Meter("ECC errors", lambda: _ecc_errors(gpu), slow=True),
        Meter("remapped rows", lambda: _remapped_rows(gpu), slow=True),
        Meter(  # last, since it blocks for 20 ms in each direction
            "PCIe traffic",
            lambda: _pcie_traffic(gpu),
            "one 20 ms reading",
            slow=True,
            fallback_for="pcie/tx_mib_per_s",
        ),
    ]


def instance_meters(
    card: Handle, own: Handle, gpu_instance: int, options: SourceOptions
) -> list[Meter]:
    """Power, clocks, heat and errors are the whole card's."""
    if not options.gpm or options.interval_s < _GPM_SHORTEST_S:
        return [_memory_meter(own)]
    gpm = Gpm(card, _INSTANCE_GPM_TAGS, gpu_instance)
    return [Meter("GPM", gpm, "GPM", cumulative=True), _memory_meter(own)]


def _whole_interval(gpu: Handle, options: SourceOptions) -> list[Meter]:
    meter = partial(Meter, cumulative=True)

    def buffer(name: str, kind: int, tag: str, scale: float, poll_s: float) -> Meter:
        read = SampleBuffer(gpu, kind, tag, scale)
        return meter(name, read, "sample buffer", poll_s, fallback_for=tag)

    def nvlink(field_id: int, tag: str) -> Meter:
        read = Rate(lambda: field(gpu, field_id, _ALL_LINKS), tag, 1 / 1024)
        return meter("NVLink counters", read, "counter", slow=True, fallback_for=tag)

    def millijoules() -> float:
        return float(nvml.nvmlDeviceGetTotalEnergyConsumption(gpu))

    # The counter moves only ten times a second, and costs as much as six reads of the buffer.
    energy = Rate(millijoules, "power/watts", 1e-3, shortest_s=0.9 * SLOW_S)
    capped = Rate(lambda: field(gpu, _POWER_CAPPED_NS), POWER_CAPPED, 1e-7)
    # Each with the shortest interval that it can resolve. The buffers are 14 s and 2.4 s deep.
    candidates = [
        (_GPM_SHORTEST_S if options.gpm else math.inf, meter("GPM", Gpm(gpu, _GPM_TAGS), "GPM")),
        (0.4, buffer("utilization buffer", _UTILIZATION_SAMPLES, "utilization", 1.0, 10.0)),
        (0.1, buffer("power buffer", _POWER_SAMPLES, "power/watts", 1e-3, 2.0)),
        (SLOW_S, meter("energy counter", energy, "energy counter", fallback_for="power/watts")),
        (1.0, meter("power cap counter", lambda: _at_most_100(capped()), "counter")),
        (0.0, nvlink(_NVLINK_TX_KIB, "nvlink/tx_mib_per_s")),
        (0.0, nvlink(_NVLINK_RX_KIB, "nvlink/rx_mib_per_s")),
    ]
    return [candidate for shortest_s, candidate in candidates if options.interval_s >= shortest_s]


def _one(tag: str, read: Callable[[], float], *, slow: bool = False) -> Meter:
    return Meter(tag, lambda: [(tag, read())], slow=slow)


_slow = partial(_one, slow=True)
_polled = partial(Meter, method="sub-sampling", poll_s=0.0)


def _memory_meter(gpu: Handle) -> Meter:
    return _polled("memory", lambda: _memory(gpu), method="reading every 0.5 s")


def _memory(gpu: Handle) -> Values:
    # Where both versions exist, the first counts the driver's reserve as used.
    info = first_known(
        lambda: nvml.nvmlDeviceGetMemoryInfo(gpu, nvml.nvmlMemory_v2),
        lambda: nvml.nvmlDeviceGetMemoryInfo(gpu),
    )
    if not info.total:
        raise nvml.NVMLError(NOT_SUPPORTED)  # the board shares the host's memory
    yield "memory/total_mib", info.total / MIB
    yield from memory_in_use(info.used / MIB)
    if hasattr(info, "reserved"):
        yield "memory/reserved_mib", info.reserved / MIB


def _utilization(gpu: Handle) -> Values:
    rates = nvml.nvmlDeviceGetUtilizationRates(gpu)
    return [("utilization", rates.gpu), ("utilization/memory", rates.memory)]


def _power(gpu: Handle) -> Values:
    yield "power/watts", nvml.nvmlDeviceGetPowerUsage(gpu) / 1000


def _video_engines(gpu: Handle) -> Values:
    yield "utilization/encoder", nvml.nvmlDeviceGetEncoderUtilization(gpu)[0]
    yield "utilization/decoder", nvml.nvmlDeviceGetDecoderUtilization(gpu)[0]


def _clock_event_reasons(gpu: Handle) -> int:
    reasons: int = first_known(
        lambda: nvml.nvmlDeviceGetCurrentClocksEventReasons(gpu),
        lambda: nvml.nvmlDeviceGetCurrentClocksThrottleReasons(gpu),
    )
    return reasons


def _temperature(gpu: Handle) -> float:
    celsius: float = first_known(
        lambda: nvml.nvmlDeviceGetTemperature(gpu, nvml.NVML_TEMPERATURE_GPU),
        lambda: nvml.nvmlDeviceGetTemperatureV(gpu, nvml.NVML_TEMPERATURE_GPU),
    )
    return celsius


def _memory_temperature(gpu: Handle) -> float:
    celsius = field(gpu, _MEMORY_CELSIUS)
    if not celsius:
        raise nvml.NVMLError(NOT_SUPPORTED)  # GPUs without the sensor may answer 0
    return celsius


def _ecc_errors(gpu: Handle) -> Values:
    count = nvml.nvmlDeviceGetTotalEccErrors
    yield "ecc/corrected_errors", count(gpu, _CORRECTED, _SINCE_DRIVER_LOAD)
    yield "ecc/uncorrected_errors", count(gpu, _UNCORRECTED, _SINCE_DRIVER_LOAD)


def _remapped_rows(gpu: Handle) -> Values:
    corrected, uncorrected, pending, failed = nvml.nvmlDeviceGetRemappedRows(gpu)
    yield "ecc/remapped_rows", corrected + uncorrected
    yield "ecc/remapped_corrected", corrected
    yield "ecc/remapped_uncorrected", uncorrected
    yield "ecc/remap_pending", pending
    yield "ecc/remap_failed", failed


def _pcie_traffic(gpu: Handle) -> Values:
    kib_per_s = nvml.nvmlDeviceGetPcieThroughput
    yield "pcie/tx_mib_per_s", kib_per_s(gpu, nvml.NVML_PCIE_UTIL_TX_BYTES) / 1024
    yield "pcie/rx_mib_per_s", kib_per_s(gpu, nvml.NVML_PCIE_UTIL_RX_BYTES) / 1024


def _at_most_100(values: Values) -> Values:
    """The counter moves in jumps, so a wholly throttled interval can read a little more."""
    return [(tag, min(value, 100.0)) for tag, value in values]

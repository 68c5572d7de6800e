"""All the rules. docs/report.md states them."""

from gpumond.report.findings.capture import kernels
from gpumond.report.findings.finding import FindingRule
from gpumond.report.findings.rules import (
    cores,
    crashes,
    data,
    hangs,
    hardware,
    lines,
    memory,
    outside,
    pace,
    settings,
    slowdowns,
    stalls,
    stragglers,
)

# Findings of equal weight are reported in this order.
RULES: list[FindingRule] = [
    crashes.crash,
    hangs.hang,
    stragglers.straggler,
    stalls.stall,
    slowdowns.slowdown,
    settings.recompiles,
    settings.debug_switches,
    settings.fp32,
    data.uneven_loaders,
    lines.blocking_lines,
    pace.host_sync,
    data.input_bound,
    cores.short_of_cores,
    lines.host_work,
    lines.unfused_optimizer,
    lines.spread_idling,
    pace.launch_bound,
    outside.outside_steps,
    outside.long_start,
    outside.gpu_idle,
    kernels.slow_kernels,
    memory.memory_leak,
    memory.out_of_memory,
    memory.short_of_memory,
    hardware.throttled,
    hardware.shared_gpu,
    hardware.low_sm_activity,
    hardware.gpu_fault,
    hardware.application_error,
    hardware.idle_allocation,
]

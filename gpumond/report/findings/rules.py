"""All the rules. docs/report.md states them."""

from gpumond.report.findings import crashes, hangs, hardware, memory, pace, stalls, stragglers
from gpumond.report.findings.finding import FindingRule

# Findings of equal weight are reported in this order.
RULES: list[FindingRule] = [
    crashes.crash,
    hangs.hang,
    stragglers.straggler,
    stalls.stall,
    pace.uneven_loaders,
    pace.host_sync,
    pace.input_bound,
    pace.launch_bound,
    memory.memory_leak,
    memory.out_of_memory,
    memory.short_of_memory,
    hardware.throttled,
    hardware.shared_gpu,
    hardware.low_sm_activity,
    hardware.gpu_fault,
    hardware.idle_allocation,
]

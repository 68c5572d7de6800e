"""What takes a share of a job's GPU: heat, a hardware brake, and other processes."""

from gpumond.report.analyse.account import Account
from gpumond.report.analyse.hardware import THROTTLED, Hardware, ProcessSums

THROTTLED_PERCENT = 5.0
NEIGHBOUR_SHARE = 0.05
NEIGHBOUR_MEMORY_SHARE = 0.10

_PRESENT_SHARE = 0.10


def is_contended(account: Account, gpu: Hardware) -> bool:
    is_throttled = max(throttled_percents(gpu)) >= THROTTLED_PERCENT
    return is_throttled or bool(neighbours_on(account, gpu) or crowd_on(account, gpu))


def throttled_percents(gpu: Hardware) -> list[float]:
    """By heat, and by a brake. A busy card at its power limit does all that it was built for."""
    return [gpu.in_scope.mean(THROTTLED[cause]) or 0.0 for cause in ("thermal", "hardware")]


def neighbours_on(account: Account, gpu: Hardware) -> list[ProcessSums]:
    """The other processes that matter, the busiest first. Empty if the job's are not listed."""
    own = _own_pids(account, gpu)
    others = [p for p in gpu.in_scope.processes.values() if own and p.pid not in own]
    return sorted((p for p in others if _matters(p, gpu)), key=lambda p: (-p.busy_s, -p.memory_mib))


def crowd_on(account: Account, gpu: Hardware) -> int | None:
    """The most processes at once, if the job's own are not listed and cannot be all of them."""
    sums, own_count = gpu.in_scope, len(gpu.ranks)
    if account.job is None or _own_pids(account, gpu):
        return None
    crowds = {count: span_s for count, span_s in sums.seconds_by_count.items() if count > own_count}
    working = sum(_matters(process, gpu) for process in sums.processes.values())
    if sum(crowds.values()) < _PRESENT_SHARE * sums.listed_s or working <= own_count:
        return None
    return max(crowds)


def _own_pids(account: Account, gpu: Hardware) -> set[int]:
    """Empty in a container, where the job's PIDs are not those that the driver lists."""
    processes = account.job.processes if account.job else []
    return gpu.whole.processes.keys() & {process.pid for process in processes}


def _matters(process: ProcessSums, gpu: Hardware) -> bool:
    listed_s = gpu.in_scope.listed_s
    if process.owner.is_mps_server:  # it works for the job
        return False
    if process.busy_s >= NEIGHBOUR_SHARE * listed_s:
        return True
    is_large = process.memory_mib >= NEIGHBOUR_MEMORY_SHARE * gpu.peaks.get("memory/total_mib", 1e9)
    return process.present_s >= _PRESENT_SHARE * listed_s and (is_large or not process.measured_s)

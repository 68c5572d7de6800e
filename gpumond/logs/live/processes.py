"""What this host can tell of a process that no longer logs."""

import contextlib
import re
import time
from pathlib import Path

from gpumond.model.health.heartbeats import ProcessState

_SAME_START_S = 2.0  # psutil counts from a boot time in whole seconds
_OOM_KILLS = re.compile(r"^oom_kill (\d+)", re.MULTILINE)


def process_state(pid: int, began: float | None = None) -> ProcessState | None:
    """None where there is no such process to see: it has ended, or is in another container."""
    import psutil  # a timer that does not log is spared the import

    try:
        process = psutil.Process(pid)
        if began is not None and abs(process.create_time() - began) > _SAME_START_S:
            return None
        status = process.status()
    except (psutil.Error, ValueError, OverflowError):
        return None
    if status in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD):
        return "dead"
    is_frozen = "frozen 1" in _cgroup_file(pid, "cgroup.events")  # as by `docker pause`
    if is_frozen or status in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
        return "stopped"
    return "alive"


class OomKills:
    """Follows the kernel's counts of the processes that it has killed for memory."""

    def __init__(self) -> None:
        self._counts: list[str] = []
        self._rose_at: float | None = None

    def seconds_since_last(self) -> float | None:
        """A kill is dated by the first call after it. The very first call sees none."""
        counts = _OOM_KILLS.findall(_text("/proc/vmstat") + _cgroup_file("self", "memory.events"))
        if len(counts) == len(self._counts) and counts != self._counts:
            self._rose_at = time.monotonic()
        self._counts = counts or self._counts
        return None if self._rose_at is None else round(time.monotonic() - self._rose_at, 1)


def _cgroup_file(pid: int | str, name: str) -> str:
    """Of cgroup v2."""
    group = re.search("^0::(.*)", _text(f"/proc/{pid}/cgroup"), re.MULTILINE)
    return _text(f"/sys/fs/cgroup{group[1].rstrip('/')}/{name}") if group else ""


def _text(path: str) -> str:
    with contextlib.suppress(OSError):
        return Path(path).read_text(errors="replace")
    return ""

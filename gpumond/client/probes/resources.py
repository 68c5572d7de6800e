"""The CPU and the memory of this process with all its descendants, against its limits."""

import contextlib
import functools
import os
import re
import time
from pathlib import Path

import psutil

from gpumond.client.process.limits import Cgroups
from gpumond.model.probes import Resources
from gpumond.model.units import MIB

_OWN_PAGES = re.compile(rb"^Pss_Anon:\s*(\d+) kB", re.MULTILINE)


class ResourceMeter:
    def __init__(self) -> None:
        self._process = psutil.Process()
        self._last: tuple[float, float] | None = None  # the time, and the CPU's seconds

    @functools.cached_property
    def _cgroups(self) -> Cgroups:
        return Cgroups()

    def read(self) -> Resources | None:
        """None the first time, since CPU use is a difference."""
        children = self._process.children(recursive=True)
        cpu_s, children_mib = _cpu_seconds(self._process), 0.0
        for child in children:
            with contextlib.suppress(psutil.Error):  # it has just ended
                cpu_s += _cpu_seconds(child)
                children_mib += _own_mib(child)
        last, self._last = self._last, (time.monotonic(), cpu_s)
        if last is None:
            return None
        span_s, cpus, memory = self._last[0] - last[0], _affinity(), self._cgroups.memory()
        return Resources(
            span_s=round(span_s, 3),
            cores=round(max(cpu_s - last[1], 0.0) / span_s, 2),
            cpus=len(cpus),
            first_cpu=min(cpus),
            cpu_quota=self._cgroups.cpu_quota,
            children=len(children),
            children_mib=round(children_mib, 2),
            memory_limit_mib=memory and round(memory.limit_mib),
            memory_used_mib=memory and round(memory.used_mib),
        )


def _affinity() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(os.getpid())  # the main thread's, which workers inherit
    return set(range(os.cpu_count() or 1))


def _cpu_seconds(process: psutil.Process) -> float:
    """With that of its children that have ended."""
    return float(sum(process.cpu_times()[:4]))


def _own_mib(process: psutil.Process) -> float:
    """A forked worker's RSS stays the same while it copies its parent's pages. Its share grows."""
    with contextlib.suppress(OSError):
        if match := _OWN_PAGES.search(Path(f"/proc/{process.pid}/smaps_rollup").read_bytes()):
            return int(match[1]) / 1024
    memory = process.memory_info()
    return float(memory.rss - getattr(memory, "shared", 0)) / MIB

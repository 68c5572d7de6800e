"""The CPU and the memory of this process with all its descendants, against its limits."""

import contextlib
import functools
import os
import re
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from gpumond.client.probes.sampling.core_wait import CoreWait
from gpumond.client.process.limits import Cgroups
from gpumond.model.printing.units import MIB
from gpumond.model.probes import Resources

_OWN_PAGES = re.compile(rb"^Pss_Anon:\s*(\d+) kB", re.MULTILINE)


class _Counters(NamedTuple):
    at: float
    own_cpu_s: float
    children_cpu_s: float


class ResourceMeter:
    def __init__(self) -> None:
        self.core_wait = CoreWait()
        self._process = psutil.Process()
        self._last: _Counters | None = None

    @functools.cached_property
    def _cgroups(self) -> Cgroups:
        return Cgroups()

    def read(self, step: int | None = None) -> Resources | None:
        """None the first time, since CPU use is a difference."""
        children = self._process.children(recursive=True)
        own = self._process.cpu_times()
        children_s, children_mib = own.children_user + own.children_system, 0.0
        for child in children:
            with contextlib.suppress(psutil.Error):  # it has just ended
                children_s += _cpu_seconds(child)
                children_mib += _own_mib(child)
        steps_s, waited_s = self.core_wait.take()
        now = _Counters(time.monotonic(), own.user + own.system, children_s)
        last, self._last = self._last, now
        if last is None:
            return None
        span_s, cpus, memory = now.at - last.at, _affinity(), self._cgroups.memory()
        children_cores = max(now.children_cpu_s - last.children_cpu_s, 0.0) / span_s
        return Resources(
            span_s=span_s,
            cores=(now.own_cpu_s - last.own_cpu_s) / span_s + children_cores,
            cpus=len(cpus),
            first_cpu=min(cpus),
            cpu_quota=self._cgroups.cpu_quota,
            children=len(children),
            children_mib=children_mib,
            memory_limit_mib=memory and round(memory.limit_mib),
            memory_used_mib=memory and round(memory.used_mib),
            children_cores=children_cores,
            preempted=waited_s / span_s,
            in_steps=steps_s / span_s,
            step=step,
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

"""The CPU and the memory of this process with all its descendants, against its limits."""

import contextlib
import functools
import os
import re
import threading
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from gpumond.client.process.limits import Cgroups
from gpumond.model.probes import Resources
from gpumond.model.units import MIB

_OWN_PAGES = re.compile(rb"^Pss_Anon:\s*(\d+) kB", re.MULTILINE)


class _Counters(NamedTuple):
    at: float
    own_cpu_s: float
    children_cpu_s: float
    thread: int
    preempted_s: float  # of that thread


class ResourceMeter:
    def __init__(self) -> None:
        self._process = psutil.Process()
        self._last: _Counters | None = None

    @functools.cached_property
    def _cgroups(self) -> Cgroups:
        return Cgroups()

    def read(self, training_thread: int) -> Resources | None:
        """None the first time, since CPU use is a difference."""
        children = self._process.children(recursive=True)
        own = self._process.cpu_times()
        children_s, children_mib = own.children_user + own.children_system, 0.0
        for child in children:
            with contextlib.suppress(psutil.Error):  # it has just ended
                children_s += _cpu_seconds(child)
                children_mib += _own_mib(child)
        preempted_s = time_preempted_s(training_thread)
        now = _Counters(
            time.monotonic(), own.user + own.system, children_s, training_thread, preempted_s
        )
        last, self._last = self._last, now
        if last is None:
            return None
        span_s, cpus, memory = now.at - last.at, _affinity(), self._cgroups.memory()
        children_cores = max(now.children_cpu_s - last.children_cpu_s, 0.0) / span_s
        waited_s = max(now.preempted_s - last.preempted_s, 0.0) if now.thread == last.thread else 0
        return Resources(
            span_s=round(span_s, 3),
            cores=round((now.own_cpu_s - last.own_cpu_s) / span_s + children_cores, 2),
            cpus=len(cpus),
            first_cpu=min(cpus),
            cpu_quota=self._cgroups.cpu_quota,
            children=len(children),
            children_mib=round(children_mib, 2),
            memory_limit_mib=memory and round(memory.limit_mib),
            memory_used_mib=memory and round(memory.used_mib),
            children_cores=round(children_cores, 2),
            preempted=round(waited_s / span_s, 2),
        )


def _affinity() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(os.getpid())  # the main thread's, which workers inherit
    return set(range(os.cpu_count() or 1))


def _cpu_seconds(process: psutil.Process) -> float:
    """With that of its children that have ended."""
    return float(sum(process.cpu_times()[:4]))


def time_preempted_s(ident: int) -> float:
    """How long a thread has been ready to run without a core. Only Linux tells."""
    for thread in threading.enumerate():
        if thread.ident == ident:
            with contextlib.suppress(OSError):
                times_ns = Path(f"/proc/self/task/{thread.native_id}/schedstat").read_bytes()
                return int(times_ns.split()[1]) / 1e9
    return 0.0


def _own_mib(process: psutil.Process) -> float:
    """A forked worker's RSS stays the same while it copies its parent's pages. Its share grows."""
    with contextlib.suppress(OSError):
        if match := _OWN_PAGES.search(Path(f"/proc/{process.pid}/smaps_rollup").read_bytes()):
            return int(match[1]) / 1024
    memory = process.memory_info()
    return float(memory.rss - getattr(memory, "shared", 0)) / MIB

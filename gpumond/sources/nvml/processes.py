"""The processes on one GPU, with the memory and the utilization of each."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import pynvml

from gpumond.model.samples import Process
from gpumond.sources.nvml.calls import Handle, Isolation, newest, or_nothing
from gpumond.sources.nvml.meters import MIB
from gpumond.sources.schedule import Pace, now

_BUFFER_S = 10.0  # the driver remembers a little more than this


class ProcessReader:
    def __init__(self, handle: Handle, isolation: Isolation, pace: Pace | None) -> None:
        self._handle = handle
        self._attempt = isolation.attempt
        self._pace = pace
        self._cursor_us = 0
        self._since_s = self._read_s = now()
        self._busy_s: dict[int, float] | None = defaultdict(float)  # None after a failure

    def poll(self) -> None:
        if now() - self._read_s > _BUFFER_S:
            self._read_utilization()

    def finish(self) -> tuple[Process, ...] | None:
        if self._pace and not self._pace.is_due():
            return None
        compute = self._attempt("processes", lambda: self._memory_by_pid("Compute"))
        if compute is None:
            return None
        graphics = self._attempt("graphics processes", lambda: self._memory_by_pid("Graphics"))
        memory = (graphics or {}) | compute
        shares = self._take_utilization(bool(memory))
        return tuple(
            Process(pid, mib, None if shares is None else shares.get(pid, 0.0), pid in compute)
            for pid, mib in sorted(memory.items())
        )

    def _memory_by_pid(self, kind: str) -> dict[int, float | None]:
        name = f"nvmlDeviceGet{kind}RunningProcesses"
        listed = newest(
            lambda: getattr(pynvml, name)(self._handle),
            lambda: getattr(pynvml, name + "_v2")(self._handle),
        )
        memory: dict[int, float | None] = {}
        for process in listed:  # under MIG, once for each instance that it uses
            used, before = process.usedGpuMemory, memory.get(process.pid)
            memory[process.pid] = before if used is None else (before or 0) + used / MIB
        return memory

    def _take_utilization(self, wanted: bool) -> Mapping[int, float] | None:
        if wanted:
            self._read_utilization()
        else:
            self._cursor_us, self._read_s = 0, now()
        busy_s, self._busy_s = self._busy_s, defaultdict(float)
        span_s, self._since_s = self._read_s - self._since_s, self._read_s
        return None if busy_s is None else {pid: 100 * s / span_s for pid, s in busy_s.items()}

    def _read_utilization(self) -> None:
        before_s, self._read_s = self._read_s, now()
        span_s = self._read_s - before_s
        samples = self._attempt("process utilization", lambda: self._samples(span_s))
        if samples is None or self._busy_s is None:
            self._busy_s = None
            return
        percents = defaultdict(list)
        for sample in samples:
            if sample.smUtil <= 100:
                percents[sample.pid].append(sample.smUtil)
        for pid, found in percents.items():
            self._busy_s[pid] += span_s * sum(found) / len(found) / 100

    def _samples(self, span_s: float) -> list[Any]:
        """The driver averages from a time on its own clock, which only its answers reveal."""
        cursor_us, self._cursor_us = self._cursor_us, 0
        samples = self._since(cursor_us)
        if samples and not cursor_us:
            samples = self._since(max(_newest_us(samples) - int(span_s * 1e6), 0))
        self._cursor_us = _newest_us(samples)
        return samples

    def _since(self, cursor_us: int) -> list[Any]:
        return or_nothing(lambda: pynvml.nvmlDeviceGetProcessUtilization(self._handle, cursor_us))


def _newest_us(samples: list[Any]) -> int:
    return max((int(sample.timeStamp) for sample in samples), default=0)

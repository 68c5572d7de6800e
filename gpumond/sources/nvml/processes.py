"""The processes on one GPU, with the memory and the utilization of each."""

from collections import defaultdict
from typing import Any

import pynvml

from gpumond.model.printing.units import MIB
from gpumond.model.samples import GpuKey, Process
from gpumond.sources.nvml.calls import Handle, ReadGuard, first_known, or_empty
from gpumond.sources.schedule import now
from gpumond.sources.source import ProcessListing, memory_by_pid


class ProcessReader:
    def __init__(self, key: GpuKey, handle: Handle, guard: ReadGuard) -> None:
        self._key = key
        self._handle = handle
        self._guard = guard
        self._cursor_us = 0
        self._read_s = now()

    def read(self) -> ProcessListing | None:
        attempt = self._guard.attempt
        before_s, self._read_s = self._read_s, now()
        span_s = self._read_s - before_s
        cursor_us, self._cursor_us = self._cursor_us, 0
        compute = attempt("processes", lambda: self._memory("Compute"))
        optional = {  # some drivers never give these
            "graphics": attempt("graphics processes", lambda: self._memory("Graphics")),
            "MPS": attempt("MPS clients", lambda: self._memory("MPSCompute")),
        }
        if compute is None:
            return None
        graphics, clients = optional["graphics"] or {}, optional["MPS"] or {}
        compute |= clients
        memory, shares = graphics | compute, None
        if memory:
            shares = attempt("process utilization", lambda: self._utilization(cursor_us, span_s))
        percents: dict[int, float] = {}
        if shares is not None:
            # An MPS client's work goes to the server's account, so no sample does not mean 0.
            percents = dict.fromkeys(memory.keys() - clients.keys(), 0.0) | shares
        processes = tuple(
            Process(pid, mib, percents.get(pid), pid in compute)
            for pid, mib in sorted(memory.items())
        )
        filled = frozenset(name for name, listed in optional.items() if listed)
        failed = frozenset(name for name in optional if optional[name] is None)
        return ProcessListing(self._key, span_s, processes, filled, failed)

    def _memory(self, kind: str) -> dict[int, float | None]:
        name = f"nvmlDeviceGet{kind}RunningProcesses"
        listed = first_known(
            lambda: getattr(pynvml, name)(self._handle),
            lambda: getattr(pynvml, name + "_v2")(self._handle),
        )
        return memory_by_pid((p.pid, p.usedGpuMemory and p.usedGpuMemory / MIB) for p in listed)

    def _utilization(self, cursor_us: int, span_s: float) -> dict[int, float]:
        """The cursor is a time on the driver's clock, which we learn only from its samples."""
        samples = self._since(cursor_us)
        if samples and not cursor_us:
            samples = self._since(max(_newest_us(samples) - int(span_s * 1e6), 0))
        self._cursor_us = _newest_us(samples)
        percents = defaultdict(list)
        for sample in samples:
            if sample.smUtil <= 100:
                percents[sample.pid].append(sample.smUtil)
        return {pid: sum(found) / len(found) for pid, found in percents.items()}

    def _since(self, cursor_us: int) -> list[Any]:
        return or_empty(lambda: pynvml.nvmlDeviceGetProcessUtilization(self._handle, cursor_us))


def _newest_us(samples: list[Any]) -> int:
    return max((int(sample.timeStamp) for sample in samples), default=0)

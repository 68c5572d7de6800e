"""The machine's CPU, RAM, disks, network and RDMA, and the daemon's own cost."""

import contextlib
import os
import resource
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import psutil

from gpumond.model.faults import Faults
from gpumond.model.printing.units import MIB
from gpumond.sources.aggregation import Values
from gpumond.sources.schedule import RateLimiter, now

_RESCAN_S = 60.0
_RDMA_WORD_BYTES = 4


class HostReader:
    """The reader of host metrics. `child_pids` is None if the daemon is embedded in a program."""

    def __init__(
        self, faults: Faults, child_pids: Callable[[], list[int]] | None, sys: Path = Path("/sys")
    ) -> None:
        self._faults = faults
        self._child_pids = child_pids
        self._sys = sys
        self._rescan = RateLimiter(_RESCAN_S)
        self._disks: set[str] = set()
        self._interfaces: set[str] = set()
        self._rdma_counters: list[Path] = []
        self._before: dict[str, Any] = {}
        self._read_s = now()
        self.read()

    def read(self) -> tuple[float, dict[str, float]]:
        """The time since the last read, and the figures for it."""
        before_s, self._read_s = self._read_s, now()
        span_s = self._read_s - before_s
        values: dict[str, float] = {}
        if self._rescan.is_due():
            self._disks = _physical_devices(self._sys / "block")
            self._interfaces = _physical_devices(self._sys / "class/net")
            self._rdma_counters = list(self._sys.glob("class/infiniband/*/ports/*/counters"))
        for part in (self._cpu, self._ram, self._disk, self._network, self._rdma, self._daemon):
            name = part.__name__.lstrip("_")
            try:
                values.update(part(span_s))
            except Exception as error:  # noqa: BLE001 - /proc is odd in many containers
                self._before.pop(name, None)
                self._faults.begin(name, f"Cannot read the host's {name} figures: {error!r}.")
            else:
                self._faults.clear(name, f"The host's {name} figures are back.")
        return span_s, values

    def _swap(self, name: str, current: Any) -> Any:
        before, self._before[name] = self._before.get(name), current
        return before

    def _cpu(self, span_s: float) -> Values:
        times = psutil.cpu_times()._asdict()
        if before := self._swap("cpu", times):
            spent = {k: max(v - before[k], 0) for k, v in times.items() if "guest" not in k}
            if total := sum(spent.values()):
                waiting = spent.get("iowait", 0)
                yield "cpu/percent", 100 * (total - spent["idle"] - waiting) / total
                if "iowait" in spent:
                    yield "cpu/iowait_percent", 100 * waiting / total

    def _ram(self, span_s: float) -> Values:
        memory = psutil.virtual_memory()
        yield "ram/used_mib", (memory.total - memory.available) / MIB
        yield "ram/total_mib", memory.total / MIB

    def _disk(self, span_s: float) -> Values:
        disks = psutil.disk_io_counters(perdisk=True, nowrap=False)
        counts = {k: (v.read_bytes, v.write_bytes) for k, v in disks.items() if k in self._disks}
        tags = ("disk/read_mib_per_s", "disk/write_mib_per_s")
        return _rates(tags, self._swap("disk", counts), counts, span_s)

    def _network(self, span_s: float) -> Values:
        links = psutil.net_io_counters(pernic=True, nowrap=False)
        names = self._interfaces or links.keys() - {"lo"}  # a container has only virtual ones
        counts = {k: (v.bytes_recv, v.bytes_sent) for k, v in links.items() if k in names}
        tags = ("network/rx_mib_per_s", "network/tx_mib_per_s")
        return _rates(tags, self._swap("network", counts), counts, span_s)

    def _rdma(self, span_s: float) -> Values:
        """It passes the kernel's network stack by, so the interfaces' counters miss it."""
        counts = {}
        for port in self._rdma_counters:
            with contextlib.suppress(OSError, ValueError):  # a virtual function may have none
                received = int((port / "port_rcv_data").read_bytes())
                sent = int((port / "port_xmit_data").read_bytes())
                counts[str(port)] = (received * _RDMA_WORD_BYTES, sent * _RDMA_WORD_BYTES)
        tags = ("rdma/rx_mib_per_s", "rdma/tx_mib_per_s")
        return _rates(tags, self._swap("rdma", counts), counts, span_s)

    def _daemon(self, span_s: float) -> Values:
        if self._child_pids is None:
            return
        pids = [os.getpid(), *self._child_pids()]
        reaped = resource.getrusage(resource.RUSAGE_CHILDREN)
        cpu_s, rss = reaped.ru_utime + reaped.ru_stime, 0
        for pid in pids:
            with contextlib.suppress(OSError):  # it has just ended
                cpu_s += cpu_time_s(pid)
                rss += _resident_bytes(pid)
        before_s = self._swap("daemon", cpu_s)
        if before_s is not None and cpu_s >= before_s:
            yield "daemon/cpu_ms_per_s", 1000 * (cpu_s - before_s) / span_s
        yield "daemon/rss_mib", rss / MIB


def cpu_time_s(pid: int) -> float:
    """From the process's CPU clock (clock_getcpuclockid), as /proc counts in steps of 10 ms."""
    return time.clock_gettime(~pid << 3 | 2)


def _resident_bytes(pid: int) -> int:
    with open(f"/proc/{pid}/statm", "rb", buffering=0) as statm:
        return int(statm.read(256).split()[1]) * resource.getpagesize()


def _physical_devices(directory: Path) -> set[str]:
    """Partitions, RAID, LVM, bridges and bonds would count the same bytes a second time."""
    return {device.parent.name for device in directory.glob("*/device")}


def _rates(
    tags: Iterable[str],
    before: Mapping[str, tuple[int, int]] | None,
    after: Mapping[str, tuple[int, int]],
    span_s: float,
) -> Values:
    """MiB a second over the devices that were there at both ends. A falling count is a reset."""
    if before and (devices := before.keys() & after.keys()):
        for column, tag in enumerate(tags):
            moved = sum(max(after[name][column] - before[name][column], 0) for name in devices)
            yield tag, moved / MIB / span_s

"""What the operating system says of this process."""

import functools
import os
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

from gpumond.client.process.checkout import program_commit
from gpumond.logs.disk.descriptors import HeldFile
from gpumond.logs.layout import host_name


class ProcessFacts(NamedTuple):
    host: str
    pid: int
    began: float  # Unix time
    cpus: int | None
    ram_mib: int
    commit: str | None = None


class Rss(NamedTuple):
    """Resident memory, in bytes."""

    total: int
    shared: int | None  # the part that is mapped files or shared memory


def read_facts() -> ProcessFacts:
    import psutil  # a timer that does not log is spared the import

    began, cpus = psutil.Process().create_time(), os.cpu_count()
    if sys.platform == "linux":
        cpus = len(os.sched_getaffinity(0))
        # psutil counts from a boot time in whole seconds.
        began += time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) - psutil.boot_time()
    ram_mib = psutil.virtual_memory().total >> 20
    return ProcessFacts(host_name(), os.getpid(), began, cpus, ram_mib, program_commit())


def read_rss() -> Rss:
    return rss_reader(os.getpid())()


@functools.cache
def rss_reader(pid: int, proc: str = "/proc") -> Callable[[], Rss]:
    """A held descriptor is quicker than psutil, but a forked child needs its own."""
    if not os.access(path := f"{proc}/self/statm", os.R_OK):
        import psutil

        process = psutil.Process(pid)
        return lambda: Rss(process.memory_info().rss, None)

    statm, page_bytes = HeldFile(path, os.O_RDONLY), os.sysconf("SC_PAGE_SIZE")

    def read() -> Rss:
        pages = os.pread(statm.descriptor(), 128, 0).split()
        return Rss(int(pages[1]) * page_bytes, int(pages[2]) * page_bytes)

    return read

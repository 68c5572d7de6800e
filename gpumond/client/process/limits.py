"""What a process's cgroups let it use. Slurm, Docker and Kubernetes all limit a job that way."""

from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import NamedTuple

from gpumond.model.printing.units import MIB

_NO_LIMIT_FROM = 2**60  # version 1 writes "none" as a huge number


class MemoryLimit(NamedTuple):
    limit_mib: float
    used_mib: float  # without the cache, which the kernel drops before it kills


class Cgroups:
    """Those of this process, of both versions, with all that lie above them."""

    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root
        self.cpu_quota = min(filter(None, map(_quota, self._directories("cpu"))), default=None)
        limits = [(_memory_limit(each), each) for each in self._directories("memory")]
        self._memory = min((each for each in limits if each[0] < _NO_LIMIT_FROM), default=None)

    def memory(self) -> MemoryLimit | None:
        if self._memory is None:
            return None
        limit, directory = self._memory
        words = _words(directory / "memory.stat")
        sizes = dict(zip(words[::2], map(int, words[1::2]), strict=False))
        used = sum(sizes.get(name, 0) for name in ("total_rss", "total_shmem"))
        used = used or sum(sizes.get(name, 0) for name in ("anon", "shmem"))
        return MemoryLimit(limit / MIB, used / MIB)

    def _directories(self, controller: str) -> Iterator[Path]:
        """A container may see its own cgroup at the top, whatever path it is told."""
        for line in _words(self._root / "proc/self/cgroup"):
            controllers, _, path = line.partition(":")[2].partition(":")
            if not controllers or controller in controllers.split(","):
                top = self._root / "sys/fs/cgroup" / (controller if controllers else "")
                own = PurePath(path.lstrip("/"))
                yield from (top / each for each in (own, *own.parents))


def _quota(directory: Path) -> float | None:
    names = "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"  # version 2 has both in one
    words = [word for name in names for word in _words(directory / name)]
    return int(words[0]) / int(words[1]) if len(words) == 2 and words[0].isdecimal() else None


def _memory_limit(directory: Path) -> int:
    words = _words(directory / "memory.max") or _words(directory / "memory.limit_in_bytes")
    return int(words[0]) if words and words[0].isdecimal() else _NO_LIMIT_FROM


def _words(path: Path) -> list[str]:
    try:
        return path.read_text(errors="replace").split()
    except OSError:
        return []

"""Finding a process's owner from /proc alone: no root, no sockets, and never its arguments."""

import contextlib
import pwd
import re
import threading
from pathlib import Path

from gpumond.model.printing.text import printable
from gpumond.model.samples import Owner

_HOST_PID_NAMESPACE = "pid:[4026531836]"  # a constant of the kernel
_LOOKUP_TIMEOUT_S = 0.2

_UID = re.compile(r"^Uid:\s+([0-9]+)", re.MULTILINE)
_SLURM_JOB = re.compile(r"slurm.*?/job_([0-9]+)(?:/|$)", re.MULTILINE)
# From Slurm 26.05 a job's cgroup goes by its SLUID, unless CgroupJobIdPaths is set.
_SLUID = re.compile(r"slurmstepd[^/\n]*\.scope/(s[0-9A-Z]{13})(?:/|$)", re.MULTILINE)
_CONTAINER = re.compile(r"[/:-]([0-9a-f]{64})(?:\.scope)?(?:/|$)", re.MULTILINE)
_POD = re.compile(r"pod([0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12}|[0-9a-f]{32})\b")


class OwnerLookup:
    def __init__(self, proc: Path = Path("/proc")) -> None:
        self._proc = proc
        self._users: dict[int, str] = {}
        self.sees_host_pids = False
        with contextlib.suppress(OSError):
            self.sees_host_pids = str((proc / "self/ns/pid").readlink()) == _HOST_PID_NAMESPACE

    def of(self, pid: int) -> Owner:
        """The driver gives host PIDs. In a container the same number is a different process."""
        if not self.sees_host_pids:
            return Owner()
        uid = _first(_UID, self._read(pid, "status"))
        cgroups = self._read(pid, "cgroup")
        container, pod = _first(_CONTAINER, cgroups), _first(_POD, cgroups)
        return Owner(
            user=None if uid is None else self._user_name(int(uid)),
            program=printable(self._read(pid, "comm").removesuffix("\n")) or None,
            slurm_job=_first(_SLURM_JOB, cgroups) or _first(_SLUID, cgroups),
            container=container and container[:12],
            pod=pod and pod.replace("_", "-"),
        )

    def _read(self, pid: int, name: str) -> str:
        try:
            return (self._proc / str(pid) / name).read_bytes().decode(errors="replace")
        except OSError:
            return ""

    def _user_name(self, uid: int) -> str:
        """The number, where there is no name or the directory service is slow to give it."""
        if uid not in self._users:
            self._users[uid] = str(uid)
            lookup = threading.Thread(target=self._look_up, args=(uid,), daemon=True)
            lookup.start()
            lookup.join(_LOOKUP_TIMEOUT_S)
        return self._users[uid]

    def _look_up(self, uid: int) -> None:
        with contextlib.suppress(KeyError):
            self._users[uid] = printable(pwd.getpwuid(uid).pw_name)


def _first(pattern: re.Pattern[str], text: str) -> str | None:
    match = pattern.search(text)
    return match[1] if match else None

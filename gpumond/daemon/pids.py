"""Checking that the process that wrote a status still runs, although PIDs are reused."""

import os
from pathlib import Path

import psutil

from gpumond.logs.layout import host_name
from gpumond.model.status import ProcessIdentity, Status


def own_identity() -> ProcessIdentity:
    return ProcessIdentity(_boot_id(), _pid_namespace(), start_ticks(os.getpid()))


def start_ticks(pid: int) -> int | None:
    """A live process's start time in ticks since boot, which setting the clock does not change."""
    try:
        after_name = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        return None if after_name[0] == b"Z" else int(after_name[19])
    except (OSError, IndexError):
        return None


def is_running(status: Status) -> bool | None:
    """None where we cannot tell: on another host, in another container, or hidden from us."""
    assert status.daemon
    pid, identity = status.daemon.pid, status.daemon.identity
    # In a system container, sandboxed services see another boot ID than everyone else does.
    this_boot = identity.boot_id == _boot_id() or (
        status.host == host_name() and status.wall_time > psutil.boot_time()
    )
    if not this_boot or identity.pid_namespace != _pid_namespace():
        return None
    if os.path.exists(f"/proc/{pid}/stat"):
        return identity.start_ticks is not None and start_ticks(pid) == identity.start_ticks
    return None if psutil.pid_exists(pid) else False


def is_on_another_machine(status: Status) -> bool:
    """A container has a host name of its own, but shares our boot."""
    assert status.daemon
    return status.host != host_name() and status.daemon.identity.boot_id != _boot_id()


def _boot_id() -> str:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return host_name()


def _pid_namespace() -> int | None:
    try:
        return os.stat("/proc/self/ns/pid").st_ino
    except OSError:
        return None

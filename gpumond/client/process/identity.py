"""Which job and rank this process is, found without talking to the other ranks."""

import contextlib
import multiprocessing
import os
import sys
import time
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import psutil

from gpumond.client.cuda.torch_calls import distributed_rank, loader_worker
from gpumond.client.process.inherit import inherited, pass_to_children

_SET_BY_LAUNCHERS = ("LOCAL_RANK", "OMPI_COMM_WORLD_RANK")
_MULTIPROCESSING_MARKS = (
    "from multiprocessing.spawn import",
    "from multiprocessing.forkserver import",
)


class Identity:
    """The job and rank of this process, unless the settings give them."""

    def __init__(self, run: str | None, rank: int | None) -> None:
        self.launch = launch_name()
        self.job = run or self.launch
        self.program = program_name()
        self.worker = loader_worker()
        self.rank, self.world_size = launched_rank()
        self._given_rank = rank
        self.refresh()

    def refresh(self) -> None:
        """torch.distributed may be initialised after the first region, and end before the last."""
        self.rank, self.world_size = distributed_rank() or (self.rank, self.world_size)
        if self._given_rank is not None:
            self.rank = self._given_rank
        if self.worker is None:
            pass_to_children("rank", self.rank)


def program_name() -> str:
    script = PurePath(sys.argv[0] if sys.argv else "")
    name = script.parent.name if script.stem == "__main__" else script.stem
    return name if name[:1].isalnum() else "python"


def launch_name(environ: Mapping[str, str] = os.environ) -> str:
    """A name that sorts by time (UTC), and that all ranks of a launch arrive at."""
    launcher = _launcher()
    began, program = launcher.create_time(), program_name()
    slurm = ".".join(filter(None, map(environ.get, ("SLURM_JOB_ID", "SLURM_STEP_ID"))))
    if slurm and _number(environ, "SLURM_STEP_NUM_TASKS", default=1) > 1:
        job_began = _number(environ, "SLURM_JOB_START_TIME")
        return f"{_stamp(job_began) if job_began else _day(began)}-{program}-slurm{slurm}"
    if _has_ranks_elsewhere(environ, launcher):
        rendezvous = environ.get("TORCHELASTIC_RUN_ID", "none")
        if rendezvous == "none":
            rendezvous = f"{environ.get('MASTER_ADDR')}-{environ.get('MASTER_PORT')}"
        return f"{_day(began)}-{program}-{rendezvous}"
    return f"{_stamp(began)}-{program}-{f'slurm{slurm}-' if slurm else ''}{launcher.pid}"


def _stamp(unix_time: float) -> str:
    return time.strftime("%Y%m%d-%H%M%S", time.gmtime(unix_time))


def _day(unix_time: float) -> str:
    """Launchers on several hosts share no clock reading finer than this."""
    return _stamp(unix_time)[:8]


def _number(environ: Mapping[str, str], *names: str, default: Any = None) -> Any:
    values = (environ.get(name, "").strip() for name in names)
    return next((int(value) for value in values if value.isdecimal()), default)


def _has_ranks_elsewhere(environ: Mapping[str, str], launcher: psutil.Process) -> bool:
    world_size = _number(environ, "WORLD_SIZE", default=1)
    if "LOCAL_WORLD_SIZE" in environ:
        return bool(world_size > _number(environ, "LOCAL_WORLD_SIZE", default=world_size))
    with contextlib.suppress(psutil.Error):
        return world_size > 1 and {"RANK", "MASTER_ADDR"} <= launcher.environ().keys()
    return False


def _launcher() -> psutil.Process:
    """The process that the user started: this one, or the one that started the ranks."""
    process = psutil.Process()
    with contextlib.suppress(psutil.Error):
        while (parent := process.parent()) and _was_launched_by(process, parent):
            process = parent
    return process


def _was_launched_by(process: psutil.Process, parent: psutil.Process) -> bool:
    command = process.cmdline()
    return (
        any(mark in word for word in command for mark in _MULTIPROCESSING_MARKS)
        or any(name in process.environ() for name in _SET_BY_LAUNCHERS)
        or command[1:] == parent.cmdline()[1:] != []  # a fork, or Windows's venv redirector
    )


def launched_rank(environ: Mapping[str, str] = os.environ) -> tuple[int, int | None]:
    """Rank and world size, as far as the way this process was started tells."""
    ranks = (
        _number(environ, "RANK"),
        _spawn_index(),
        None if loader_worker() is None else inherited("rank"),
        _number(environ, "OMPI_COMM_WORLD_RANK", "SLURM_PROCID", "LOCAL_RANK"),
    )
    world_size = _number(environ, "WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
    return next((rank for rank in ranks if rank is not None), 0), world_size


def _spawn_index() -> int | None:
    """torch.multiprocessing.spawn sets no variable: it only passes the index to its function."""
    process: Any = multiprocessing.current_process()
    with contextlib.suppress(AttributeError, IndexError):
        if process._target.__module__ == "torch.multiprocessing.spawn":
            return int(process._args[1])
    return None

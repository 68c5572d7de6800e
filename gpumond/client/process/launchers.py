"""Telling one launch from another, by the variables and the processes that its launcher leaves."""

import contextlib
import hashlib
import os
import sys
import time
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import psutil

_SET_BY_LAUNCHERS = ("LOCAL_RANK", "OMPI_COMM_WORLD_RANK", "MPI_LOCALRANKID")
_SET_IN_RAY_TRAIN = ("RAY_RAYLET_PID", "NODE_RANK", "LOCAL_WORLD_SIZE", "MASTER_PORT")
_MULTIPROCESSING_MARKS = (
    "from multiprocessing.spawn import",
    "from multiprocessing.forkserver import",
)


def program_name(environ: Mapping[str, str] = os.environ) -> str:
    if _is_ray_train(environ):  # the script is Ray's own
        return "ray_train"
    script = PurePath(sys.argv[0] if sys.argv else "")
    name = script.parent.name if script.stem == "__main__" else script.stem
    return name if name[:1].isalnum() else "python"


def launch_name(environ: Mapping[str, str] = os.environ) -> str:
    """A name that sorts by time (UTC), and that all ranks of a launch arrive at."""
    launcher = _launcher()
    began, program = launcher.create_time(), program_name(environ)
    master = f"{environ.get('MASTER_ADDR')}-{environ.get('MASTER_PORT')}"
    # Ray and mpirun come before Slurm: the step that a rank is in only started their daemons.
    if _is_ray_train(environ):
        return f"{_day(began)}-{program}-{master}"
    if mpi_job := _mpi_job_on_several_hosts(environ):
        return f"{_day(began)}-{program}-{mpi_job}"
    slurm = ".".join(filter(None, map(environ.get, ("SLURM_JOB_ID", "SLURM_STEP_ID"))))
    if slurm and number_in(environ, "SLURM_STEP_NUM_TASKS", default=1) > 1:
        job_began = number_in(environ, "SLURM_JOB_START_TIME")
        return f"{_stamp(job_began) if job_began else _day(began)}-{program}-slurm{slurm}"
    if _has_ranks_elsewhere(environ, launcher):
        run_id = environ.get("TORCHELASTIC_RUN_ID", "none")
        return f"{_day(began)}-{program}-{master if run_id == 'none' else run_id}"
    return f"{_stamp(began)}-{program}-{f'slurm{slurm}-' if slurm else ''}{launcher.pid}"


def rendezvous_of(environ: Mapping[str, str] = os.environ) -> str | None:
    """Where the ranks meet. Two launches that run at the same time cannot share it."""
    if not _is_ray_train(environ) and (mpi_job := _mpi_job_on_several_hosts(environ)):
        return mpi_job
    if "MASTER_ADDR" in environ and "MASTER_PORT" in environ:
        return f"{environ['MASTER_ADDR']}:{environ['MASTER_PORT']}"
    return None


def number_in(environ: Mapping[str, str], *names: str, default: Any = None) -> Any:
    """The first of these variables that holds a whole number."""
    values = (environ.get(name, "").strip() for name in names)
    return next((int(value) for value in values if value.isdecimal()), default)


def _stamp(unix_time: float) -> str:
    return time.strftime("%Y%m%d-%H%M%S", time.gmtime(unix_time))


def _day(unix_time: float) -> str:
    """Launchers on several hosts share no clock reading finer than this."""
    return _stamp(unix_time)[:8]


def _is_ray_train(environ: Mapping[str, str]) -> bool:
    """All of a host's workers are children of one raylet, whichever launch they belong to."""
    is_torchrun = "TORCHELASTIC_RUN_ID" in environ  # as a Ray job may start
    return all(name in environ for name in _SET_IN_RAY_TRAIN) and not is_torchrun


def _mpi_job_on_several_hosts(environ: Mapping[str, str]) -> str | None:
    size = number_in(environ, "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", default=1)
    if size <= number_in(environ, "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", default=size):
        return None
    job = environ.get("PMIX_NAMESPACE") or _hydra_control_port()
    if job is None:
        return None
    return f"mpi{hashlib.sha256(os.fsencode(job)).hexdigest()[:8]}"


def _hydra_control_port() -> str | None:
    """MPICH has no variable for the job. Its proxy on each host is given mpirun's address."""
    with contextlib.suppress(psutil.Error, ValueError, IndexError):
        command = _launcher().cmdline()
        return command[command.index("--control-port") + 1]
    return None


def _has_ranks_elsewhere(environ: Mapping[str, str], launcher: psutil.Process) -> bool:
    world_size = number_in(environ, "WORLD_SIZE", default=1)
    if local_size := number_in(environ, "LOCAL_WORLD_SIZE", "LOCAL_SIZE"):  # torchrun, DeepSpeed
        return bool(world_size > local_size)
    try:
        given = launcher.environ()  # as it was started, without what it has set since
    except psutil.Error:
        return False
    if "NODE_RANK" in given and number_in(given, "WORLD_SIZE") != 1:  # Lightning
        return "MASTER_ADDR" in environ and "MASTER_PORT" in environ
    return world_size > 1 and {"RANK", "MASTER_ADDR"} <= given.keys()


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

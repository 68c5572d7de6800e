"""Which job and rank this process is, found without talking to the other ranks."""

import contextlib
import multiprocessing
import os
from collections.abc import Mapping
from typing import Any

from gpumond.client.cuda.torch_calls import distributed_rank, loader_worker
from gpumond.client.process.inherit import inherited, pass_to_children
from gpumond.client.process.launchers import launch_name, number_in, program_name, rendezvous_of

_WORLD_SIZES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")


class Identity:
    """The job and rank of this process, unless the settings give them."""

    def __init__(self, run: str | None, rank: int | None) -> None:
        self.launch = launch_name()
        self.job = run or self.launch
        self.program = program_name()
        self.worker = loader_worker()
        self.rank, self.world_size = launched_rank()
        self.rendezvous: str | None = None
        self._given_rank = rank
        self.refresh()

    def refresh(self) -> None:
        """torch.distributed may be initialised after the first region, and end before the last."""
        self.rank, self.world_size = distributed_rank() or (self.rank, self.world_size)
        if self._given_rank is not None:
            self.rank = self._given_rank
        if self.rendezvous is None and self.world_size not in (None, 1):
            self.rendezvous = rendezvous_of()
        if self.worker is None:
            pass_to_children("rank", self.rank)


def launched_rank(environ: Mapping[str, str] = os.environ) -> tuple[int, int | None]:
    """Rank and world size, as far as the way this process was started tells."""
    ranks = (
        number_in(environ, "RANK"),
        _spawn_index(),
        None if loader_worker() is None else inherited("rank"),
        number_in(environ, "OMPI_COMM_WORLD_RANK", "PMI_RANK"),
        number_in(environ, "SLURM_PROCID") or None,  # Lightning's ranks inherit a batch script's 0
        number_in(environ, "LOCAL_RANK"),
    )
    world_size = number_in(environ, *_WORLD_SIZES)
    return next((rank for rank in ranks if rank is not None), 0), world_size


def _spawn_index() -> int | None:
    """torch.multiprocessing.spawn sets no variable: it only passes the index to its function."""
    process: Any = multiprocessing.current_process()
    with contextlib.suppress(AttributeError, IndexError):
        if process._target.__module__ == "torch.multiprocessing.spawn":
            return int(process._args[1])
    return None

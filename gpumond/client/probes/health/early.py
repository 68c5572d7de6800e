"""Logging before the first region, when nothing yet says that a process trains."""

import multiprocessing
import os
import sysconfig
from typing import TYPE_CHECKING

from gpumond.client.aggregate.writer import JobWriter
from gpumond.client.cuda.torch_calls import distributed_rank
from gpumond.client.probes.calls import Calls, calls_of, program_threads
from gpumond.client.probes.health.start_up import StartUp
from gpumond.client.settings import Settings
from gpumond.model.points import Ending

if TYPE_CHECKING:
    from gpumond.client.session import Session

_WORLD_SIZES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
_WRITE_S = 2.0


def is_rank(calls: Calls) -> bool:
    """Of several. A launcher, and a rank's helpers, may have a rank's variables too."""
    if calls.is_launching:
        return False
    if distributed_rank() is not None or calls.is_in_rendezvous:
        return True
    if multiprocessing.parent_process() is not None:
        return calls.is_in("torch.multiprocessing.spawn")
    if calls.own_location is None or calls.is_in("subprocess"):
        return False
    return any(os.environ.get(name, "").strip() not in ("", "1") for name in _WORLD_SIZES)


def has_begun_training(calls: Calls) -> bool:
    return calls.region in ("data", "forward", "backward")


def is_compiler_at_work() -> bool:
    """It goes through `sys.modules`, which beginning a log would change."""
    stacks = (calls_of(thread.ident or 0) for thread in program_threads())
    return any(calls.is_in("torch._dynamo", "torch._inductor") for calls in stacks)


class EarlyLog:
    """A writer that is made only once there is something to say.

    So protobuf is not imported ahead of the program, which may yet choose its implementation.
    """

    def __init__(self, session: "Session") -> None:
        import psutil  # noqa: F401 - or the watchdog's thread would

        sysconfig.get_path("stdlib")  # which imports too
        self.writer: JobWriter | None = None
        self.start_up = StartUp(session.system.clock())
        self._session = session
        self._settings = Settings()

    def begin(self) -> None:
        if self.writer is None:
            settings = self._settings = self._session.configuration.resolve()
            if settings.logdir is not None:
                self.writer = JobWriter(self._session.system, settings.logdir, settings)

    def hand_over(self, settings: Settings) -> JobWriter | None:
        """The session goes on with it, unless the program has chosen another place since."""
        old = self._settings
        if (old.logdir, old.run, old.rank) != (settings.logdir, settings.run, settings.rank):
            self.end(Ending())
        writer, self.writer = self.writer, None
        return writer

    def end(self, ending: Ending) -> None:
        writer, self.writer = self.writer, None
        if writer is not None:
            writer.end_runs(ending)
            writer.close(_WRITE_S)

"""The run in which a launcher, such as torchrun, notes how its processes ended."""

import os
import time
from pathlib import Path
from typing import Final

from gpumond.logs.entries import Entry, Header, Run
from gpumond.logs.jobs import job_directory, make_new
from gpumond.logs.layout import JOBS, host_name
from gpumond.logs.records import vitals
from gpumond.logs.spool import Spool
from gpumond.model.faults import Say
from gpumond.model.health.heartbeats import Exits

ROLE: Final = "launcher"

_WRITE_S = 2.0


def log_exits(logdir: Path, exits: Exits, say: Say) -> None:
    """Nothing is written where no job has logged.

    The run lies below jobs/, where every user may write and where `prune` looks.
    """

    def place(run: Run) -> Run:
        return Run(make_new(logdir, run.path)[0], run.header)

    header = Header(role=ROLE, host=host_name())
    if (logdir / JOBS).is_dir():
        spool = Spool(logdir, capacity=1, say=say, place=place)
        stamp = time.strftime("%Y%m%d-%H%M%S", time.gmtime())
        run = Run(job_directory(f"{stamp}-{ROLE}-{os.getpid()}@{header.host}"), header)
        spool.put(run, Entry(0, time.time(), notes=[vitals.encode(exits)]))
        spool.close(_WRITE_S)

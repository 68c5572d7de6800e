"""The run in which a launcher, such as torchrun, notes how its processes ended."""

import time
from pathlib import Path, PurePath
from typing import Final

from gpumond.logs import vitals
from gpumond.logs.entries import Entry, Header, Run
from gpumond.logs.jobs import make_new
from gpumond.logs.layout import JOBS, host_name
from gpumond.logs.spool import Spool
from gpumond.model.faults import Say
from gpumond.model.heartbeats import Exits

ROLE: Final = "launcher"

_WRITE_S = 2.0


def log_exits(logdir: Path, exits: Exits, say: Say) -> None:
    """Nothing is written where no job has logged."""

    def place(run: Run) -> Run:
        return Run(make_new(logdir, run.path)[0], run.header)

    header = Header(role=ROLE, host=host_name())
    if (logdir / JOBS).is_dir():
        spool = Spool(logdir, capacity=1, say=say, place=place)
        spool.put(Run(PurePath(ROLE), header), Entry(0, time.time(), notes=[vitals.encode(exits)]))
        spool.close(_WRITE_S)

"""The run in which `gpumond run` notes that its command began, and how it ended."""

import os
import time
from pathlib import Path

from gpumond.logs.entries import Entry, Header, Run
from gpumond.logs.layout import COMMAND_RUN, host_name
from gpumond.logs.records import job_records
from gpumond.logs.spool import Spool
from gpumond.model.faults import Say
from gpumond.model.points import Ending

_WRITE_S = 2.0


def log_command(logdir: Path, ending: Ending | None, say: Say) -> None:
    """Without an ending, the file holds only the time at which the command began."""
    spool, now = Spool(logdir, capacity=1, say=say), time.time()
    run = Run(COMMAND_RUN, Header(role="command", host=host_name(), pid=os.getpid()))
    spool.put(run, Entry(0, now, notes=[job_records.encode(ending, now)] if ending else []))
    spool.close(_WRITE_S)

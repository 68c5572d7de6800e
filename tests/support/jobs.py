"""Writing the logs of ranks that are running, with no program behind them."""

import os
import time
from pathlib import Path

import psutil

from gpumond.logs import layout
from gpumond.logs.entries import Entry, Header, Run
from gpumond.logs.records import job_records
from gpumond.logs.writer import RunWriter
from gpumond.model.health.heartbeats import Collective, Heartbeat, Pace, Stand
from gpumond.model.locations import Location
from gpumond.model.points import Launch

NO_SUCH_PID = 2**22 + 1
PACE = Pace(250.0, 10.0, (("samples", 128.0),))
MOVING = Heartbeat(1204, "forward", 0.0, 120.0, PACE)
IN_LOADER = Stand(Location("/src/data.py", 88, "load_shard"), wait="loader", in_loop=True)
IN_COLLECTIVE = Stand(wait="collective", in_loop=True, collective=Collective("all_reduce", 7, "0"))
STUCK = Heartbeat(1204, "data", 400.0, 120.0, PACE, IN_LOADER)
WAITING = Heartbeat(1204, "backward", 400.0, 120.0, PACE, IN_COLLECTIVE)


class Rank:
    """Unless a PID or a host is given, its process is the test's own."""

    def __init__(self, logdir, job="gpt", rank=0, *, run=None, began=None, part=1, **header):
        header = {"host": layout.host_name(), "pid": os.getpid()} | header
        if began is None:
            is_there = psutil.pid_exists(header["pid"])
            began = psutil.Process(header["pid"] if is_there else None).create_time()
        launch = Launch(header.pop("launch", "launch"), part, began, "train")
        path = Path("jobs", layout.safe_name(job), run or f"rank{rank}-cpu")
        self.directory = Path(logdir, path)
        self._run = Run(path, Header("job", job=job, rank=rank, **header))
        self._standing = [job_records.encode(launch, 0)]
        self._writer = RunWriter(Path(logdir))

    @property
    def file(self):
        return layout.event_files(self.directory)[-1]

    def log(self, *values, ago_s=0.0, notes=()):
        then = time.time() - ago_s
        notes = [*(job_records.encode(value, then) for value in values), *notes]
        self._writer.write(self._run, Entry(0, then, {}, notes, self._standing))
        self._writer.close()
        *older, newest = layout.event_files(self.directory)
        for path in older:  # one file, as a rank that keeps it open has
            newest.write_bytes(path.read_bytes() + newest.read_bytes())
            path.unlink()
        os.utime(newest, (then, then))
        return self


def log_job(logdir, heartbeats, job="gpt", *, world_size=None, ago_s=0.0, **options):
    """A rank for each heartbeat. The first is the test's process, and the rest are elsewhere."""
    ranks = []
    for number, heartbeat in enumerate(heartbeats):
        place = {"host": "other", "pid": NO_SUCH_PID + number} if number else {}
        size = world_size or len(heartbeats)
        ranks.append(Rank(logdir, job, number, world_size=size, **place | options))
        ranks[-1].log(heartbeat, ago_s=ago_s)
    return ranks

"""The container's health check: exits 0 if the daemon is logging fresh samples of some GPU."""

import sys
import time

from gpumond.daemon.settings import load_logdir
from gpumond.daemon.state import read_live_status
from gpumond.model.status import Status

_SLACK_S = 30.0


def health_problem(status: Status | None) -> str | None:
    if status is None or status.daemon is None:
        return "No daemon is writing its status."
    newest = max((gpu.wall_time for gpu in status.gpus if gpu.up), default=0.0)
    if time.time() - newest > status.daemon.interval_s + _SLACK_S:
        return " ".join(["No GPU is being sampled.", *status.faults])
    return None if status.daemon.logging else " ".join(status.faults)


if __name__ == "__main__":
    sys.exit(health_problem(read_live_status(load_logdir(None))))

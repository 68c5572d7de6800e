"""Noting that the OOM killer struck as a command ended. A process that it kills cannot."""

import contextlib
import threading
from collections.abc import Iterator
from pathlib import Path

from gpumond.logs.launchers import log_exits
from gpumond.logs.live.processes import OomKills
from gpumond.model.faults import Say
from gpumond.model.health.heartbeats import Exits

_POLL_S = 5.0


@contextlib.contextmanager
def noting_oom_kills(directory: Path, say: Say) -> Iterator[None]:
    kills, is_over = OomKills(), threading.Event()

    def follow() -> None:
        while not is_over.wait(_POLL_S):
            kills.seconds_since_last()

    kills.seconds_since_last()
    threading.Thread(target=follow, daemon=True).start()
    try:
        yield
    finally:
        is_over.set()
        if (ago_s := kills.seconds_since_last()) is not None:
            log_exits(directory, Exits((), ago_s), say)

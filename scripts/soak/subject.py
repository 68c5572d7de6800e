"""The daemon under soak: `subject.py LOGDIR COUNTS_FILE INTERVAL_S`.

It is the real daemon on a fast clock: each of its short intervals passes for five seconds, so that
its files rotate as they would in service. It counts what it has sampled and dropped.
"""

import json
import signal
import sys
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from gpumond.daemon.core import Daemon
from gpumond.daemon.settings import DaemonSettings
from gpumond.model.samples import Sample
from gpumond.sources.schedule import RateLimiter

PRETENDED_INTERVAL_S = 5.0
_BACKLOG = 200


class CountingSink:
    def __init__(self, path: Path) -> None:
        self.backlog: Callable[[], int] = lambda: 0
        self._path = path
        self._taken: Counter[str] = Counter()
        self._limiter = RateLimiter(0.2)

    def write(self, sample: Sample) -> None:
        self._taken[f"gpu_{sample.gpu.label}" if sample.gpu else "host"] += 1
        if self._limiter.is_due():
            self.save()
        if self.backlog() > _BACKLOG:
            time.sleep(0.001)  # the clock must not run faster than a healthy disk thread can write

    def close(self, timeout_s: float) -> None:
        """The final counts are saved later, once the drops are known."""

    def save(self, **more: int) -> None:
        draft = self._path.with_suffix(".new")
        draft.write_text(json.dumps({"taken": self._taken, **more}))
        draft.replace(self._path)


def main(logdir: Path, counts_path: Path, interval_s: float) -> None:
    began, speed = time.monotonic(), PRETENDED_INTERVAL_S / interval_s
    counts = CountingSink(counts_path)
    daemon = Daemon(
        DaemonSettings(logdir, interval_s=interval_s),
        say=lambda message: print(message, flush=True),
        sinks=[counts],
        wall_clock=lambda: 1.7e9 + speed * (time.monotonic() - began),
    )
    counts.backlog = lambda: daemon.spool.held
    signal.signal(signal.SIGTERM, lambda *_: daemon.stop())
    daemon.run()
    counts.save(dropped=daemon.spool.dropped)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), float(sys.argv[3]))

"""Running monitors side by side, and measuring what each costs with all its processes."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import psutil

from gpumond.logs.entries import Entry
from gpumond.logs.reader import read_file
from gpumond.sources.host import cpu_time_s


@dataclass(frozen=True)
class Cost:
    cpu_ms_per_s: float
    rss_mib: float


class Monitor:
    def __init__(
        self, arguments: list[str], run: Path, env: Mapping[str, str] = {}, cwd: Path | None = None
    ) -> None:
        self._run = run
        self._popen = subprocess.Popen(
            [sys.executable, *arguments],
            stdout=subprocess.DEVNULL,
            env={**os.environ, **env},
            cwd=cwd,
        )
        self._process = psutil.Process(self._popen.pid)

    def family(self) -> list[psutil.Process]:
        if self._popen.poll() is not None:
            raise RuntimeError(f"{self._popen.args} has exited")
        return [self._process, *self._process.children(recursive=True)]

    def usage(self) -> tuple[float, float]:
        """CPU seconds so far, those of ended children too, and resident MiB."""
        cpu_s = rss = 0.0
        for process in self.family():
            with contextlib.suppress(OSError, psutil.Error):
                times = process.cpu_times()
                cpu_s += cpu_time_s(process.pid) + times.children_user + times.children_system
                rss += process.memory_info().rss
        return cpu_s, rss / 2**20

    def entries(self) -> list[Entry]:
        return [entry for path in sorted(self._run.glob("*tfevents*")) for entry in read_file(path)]

    def await_first_entry(self) -> None:
        while self.family() and not self.entries():
            time.sleep(0.01)

    def stop(self) -> None:
        self._popen.terminate()
        self._popen.wait()


def gpumond(
    logdir: Path, *flags: str, env: Mapping[str, str] = {}, package: Path | None = None
) -> Monitor:
    """`package` is the directory gpumond/ of the version to run. `-m` looks in `cwd` first."""
    arguments = ["-m", "gpumond", "start", "--logdir", str(logdir), *flags]
    return Monitor(arguments, logdir / "gpu_0", env, cwd=package and package.parent)


def peer(logdir: Path, kind: str) -> Monitor:
    return Monitor([str(Path(__file__).with_name("peers.py")), kind, str(logdir)], logdir)


def nvitop_exporter(logdir: Path, interval_s: int) -> Monitor:
    """Nobody scrapes it, which is in its favour."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = ["--bind-address=127.0.0.1", f"--port={port}", f"--interval={interval_s}"]
    return Monitor(["-m", "nvitop_exporter", "--hostname=localhost", *flags], logdir)


def costs(monitors: Mapping[str, Monitor], work: Callable[[], object]) -> dict[str, Cost]:
    """What each monitor uses while `work` runs."""
    before, began = {name: m.usage() for name, m in monitors.items()}, time.monotonic()
    work()
    after, span_s = {name: m.usage() for name, m in monitors.items()}, time.monotonic() - began
    return {
        name: Cost(1000 * (cpu_s - before[name][0]) / span_s, rss_mib)
        for name, (cpu_s, rss_mib) in after.items()
    }

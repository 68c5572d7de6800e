"""What alerts and the exporter cost the daemon's own process, and what a crowd of clients does.

It uses 8 stand-in GPUs and takes under three minutes. Run it as: python -m scripts.exporter_cost
"""

import contextlib
import os
import socket
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

from tests.standins.driver import Driver, build_library
from tests.standins.webhook import Webhook
from tests.support.daemons import DaemonProcess
from tests.support.metrics import ANY_PORT, get, metrics_url, scrape

GPUS, SPAN_S, SCRAPE_S, SCRAPERS, HELD_OPEN = 8, 60, 15, 16, 600
EXPORTER = {"GPUMOND_PROMETHEUS": ANY_PORT}
WITH_DCGM = {**EXPORTER, "GPUMOND_DCGM_NAMES": "on"}


@contextlib.contextmanager
def running(environment: dict[str, str]) -> Iterator[DaemonProcess]:
    with tempfile.TemporaryDirectory() as scratch:
        daemon = DaemonProcess(Path(scratch, "runs"), Path(scratch, "said"), (), env=environment)
        try:
            daemon.next_up(3)
            yield daemon
        finally:
            daemon.stop()


def cpu_ms(daemon: DaemonProcess) -> float:
    threads = Path(f"/proc/{daemon.pid}/task").glob("*/schedstat")
    return sum(int(path.read_text().split()[0]) for path in threads) / 1e6


def rss_mib(daemon: DaemonProcess) -> float:
    return daemon.process.memory_info().rss / 2**20


def at_rest(environment: dict[str, str]) -> str:
    with running(environment) as daemon:
        before_ms, series = cpu_ms(daemon), 0
        for _ in range(SPAN_S // SCRAPE_S):
            if "GPUMOND_PROMETHEUS" in environment:
                series = len(scrape(daemon).samples)
            time.sleep(SCRAPE_S)
        rate = (cpu_ms(daemon) - before_ms) / SPAN_S
        return f"{rate:.1f} ms of CPU a second, {rss_mib(daemon):.0f} MiB, {series} series"


def scrape_until(url: str, end_s: float) -> int:
    count = 0
    while time.monotonic() < end_s:
        count += get(url)[0] == 200
    return count


def dawdle_until(url: str, end_s: float) -> int:
    """Opens connections that either never finish asking or never read the answer."""
    held: deque[socket.socket] = deque()
    count = 0
    while time.monotonic() < end_s:
        held.append(client := socket.socket())
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        client.connect((urlsplit(url).hostname, urlsplit(url).port))
        client.sendall(b"GET /metrics HTTP/1.1\r\n\r\n" if count % 2 else b"GET /m")
        count += 1
        if len(held) > HELD_OPEN:
            held.popleft().close()
        time.sleep(0.005)
    return count


def under_a_crowd() -> str:
    with running({**WITH_DCGM, "GPUMOND_INTERVAL": "1"}) as daemon:
        url, end_s, before_mib = metrics_url(daemon), time.monotonic() + SPAN_S, rss_mib(daemon)
        with ThreadPoolExecutor(SCRAPERS + 1) as pool:
            scrapers = [pool.submit(scrape_until, url, end_s) for _ in range(SCRAPERS)]
            dawdler = pool.submit(dawdle_until, url, end_s)
        runs = [daemon.entries(gpu)[1:] for gpu in range(GPUS)]
        missed = sum(
            r[-1].step - r[0].step + 1 - sum(e.scalars["health/up"] for e in r) for r in runs
        )
        worst_s = max(abs(e.records("sample")[0]["span_s"] - 1) for run in runs for e in run)
        return (
            f"{sum(scraper.result() for scraper in scrapers)} pages served beside "
            f"{dawdler.result()} stalled connections; {missed:.0f} samples missed, spans within "
            f"{1000 * worst_s:.0f} ms; {before_mib:.0f} MiB before, {rss_mib(daemon):.0f} after"
        )


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch, Webhook() as webhook:
        driver = Driver(Path(scratch, "driver"), build_library(Path(scratch)), GPUS)
        for gpu in range(GPUS):
            driver.set_processes(gpu, (os.getpid(), 900, 50))
        os.environ.update(driver.environment)
        cases = {
            "No alerts": {"GPUMOND_ALERTS": "none"},
            "The defaults": {},
            "A webhook": {"GPUMOND_WEBHOOK": webhook.url},
            "--prometheus": EXPORTER,
            "--dcgm-names too": WITH_DCGM,
        }
        with ThreadPoolExecutor(len(cases)) as pool:
            for name, result in zip(cases, pool.map(at_rest, cases.values()), strict=True):
                print(f"{name}: {result}")
        print(f"A crowd: {under_a_crowd()}")


if __name__ == "__main__":
    main()

"""What every test shares: a clean environment, and skipping `gpu` tests without a GPU."""

import functools
import gc
import multiprocessing
import os
import signal
import subprocess

import pytest

from tests.standins.driver import Driver, build_library
from tests.support.daemons import DaemonProcess


@functools.cache
def has_gpu():
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired):
        return False
    return listing.stdout.startswith(b"GPU ")


def pytest_configure():
    """In the background or under nohup these are ignored, and our children would inherit that."""
    for name in ("SIGINT", "SIGQUIT", "SIGHUP"):
        if (number := getattr(signal, name, None)) and signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not has_gpu():
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


@pytest.fixture(autouse=True)
def _isolated(monkeypatch, tmp_path):
    """No setting leaks in from the developer's shell, and no `runs/` lands in the checkout."""
    for name in [name for name in os.environ if name.startswith("GPUMOND_")]:
        monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _no_workers_left():
    """Collecting a loader with live workers would stall some thread of a later test for 5 s."""
    yield
    if multiprocessing.active_children():
        for each in gc.get_objects():
            if type(each).__name__ == "_MultiProcessingDataLoaderIter":
                each._shutdown_workers()


@pytest.fixture(scope="session")
def nvml_library(tmp_path_factory):
    return build_library(tmp_path_factory.mktemp("nvml"))


@pytest.fixture
def driver(nvml_library, tmp_path_factory, monkeypatch):
    """Two stand-in GPUs, which every process that the test starts will see."""
    driver = Driver(tmp_path_factory.mktemp("driver"), nvml_library)
    for name, value in driver.environment.items():
        monkeypatch.setenv(name, value)
    return driver


@pytest.fixture
def start(tmp_path, tmp_path_factory):
    """Starts `gpumond start`, by default into `runs/`, and ends it with the test."""
    started = []

    def start(*arguments, interval=0.25, logdir=tmp_path / "runs", **options):
        transcript = tmp_path_factory.mktemp("daemon") / "transcript"
        arguments = ("--interval", interval, *arguments)
        started.append(DaemonProcess(logdir, transcript, arguments, **options))
        return started[-1]

    yield start
    for daemon in started:
        daemon.kill()

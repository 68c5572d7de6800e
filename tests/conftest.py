"""What every test shares: a clean environment, and skipping `gpu` tests without a GPU."""

import functools
import os
import subprocess

import pytest


@functools.cache
def has_gpu():
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired):
        return False
    return listing.stdout.startswith(b"GPU ")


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

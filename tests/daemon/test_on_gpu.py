"""The daemon against a real driver, under a steady load."""

import json
import os
import statistics
import subprocess
import sys

import pytest

from tests.support.daemons import run

pytestmark = pytest.mark.gpu

# One thread spins, which holds utilization, power and clocks steady.
STEADY_LOAD = """
import torch
held = torch.empty(2 << 30, dtype=torch.uint8, device="cuda")
torch.cuda._sleep(1)
print(flush=True)
while True:
    torch.cuda._sleep(200_000_000)
    torch.cuda.synchronize()
"""
FIELDS = {
    "utilization.gpu": ("utilization", {"abs": 3}),
    "memory.used": ("memory_used", {"abs": 2}),
    "memory.total": ("memory/total_mib", {"abs": 1}),
    "power.draw": ("power/watts", {"rel": 0.05}),
    "enforced.power.limit": ("power/limit_watts", {"abs": 0.01}),
    "temperature.gpu": ("temperature/celsius", {"abs": 2}),
    "clocks.sm": ("clocks/sm_mhz", {"rel": 0.02}),
    "clocks.mem": ("clocks/memory_mhz", {"rel": 0.02}),
}


@pytest.fixture(scope="module")
def load():
    first_gpu = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": "0"}
    command = [sys.executable, "-c", STEADY_LOAD]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | first_gpu) as process:
        assert process.stdout.readline()
        yield process
        process.kill()


def ask_nvidia_smi():
    command = ["nvidia-smi", "-i", "0", f"--query-gpu={','.join(FIELDS)}"]
    row = subprocess.check_output([*command, "--format=csv,noheader,nounits"], text=True)
    return dict(zip(FIELDS, map(float, row.split(",")), strict=True))


@pytest.mark.parametrize("flags", [("--source=nvml",), ("--no-gpm",), ("--source=smi",)], ids=str)
def test_values_agree_with_nvidia_smis_own(load, start, flags):
    daemon = start("--gpus=0", *flags, interval=1)
    daemon.next_up(4)
    expected = ask_nvidia_smi()
    assert daemon.stop() == 0
    assert "gpumond:" not in daemon.output
    for field, (tag, tolerance) in FIELDS.items():
        logged = statistics.fmean(daemon.values(tag)[-2:])
        print(f"{tag}: {logged:.1f}, nvidia-smi {expected[field]:.1f}")
        assert logged == pytest.approx(expected[field], **tolerance), tag
    assert not daemon.values("health/dropped_readings")
    if flags == ("--no-gpm",):
        assert "sample buffer" in {gpu["methods"]["utilization"] for gpu in daemon.records("gpu")}


def test_one_busy_thread_shows_as_low_sm_activity(load, start):
    daemon = start("--gpus=0", interval=1)
    scalars = daemon.next_up(2)[-1].scalars
    if "utilization/sm" not in scalars:
        pytest.skip("this card has no GPM")
    assert scalars["utilization"] > 95
    assert scalars["utilization/sm"] < 5


def test_status_names_the_process(load):
    """After the client's tests, pytest itself is on the card too, idle and with a large cache."""
    processes = json.loads(run("status", "--json").stdout)["gpus"][0]["processes"]
    process = max(processes, key=lambda process: process["utilization"] or 0)
    assert process["memory_mib"] > 2048
    assert process["idle_s"] == 0
    if os.readlink("/proc/self/ns/pid") == "pid:[4026531836]":
        assert process["pid"] == load.pid
        assert process["owner"]["program"].startswith(("python", "pt_main"))

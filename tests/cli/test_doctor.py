import os
import socket

import pytest

from tests.standins.driver import GPU_IS_LOST, VERSION_MISMATCH
from tests.support.daemons import run


@pytest.fixture
def doctor(tmp_path):
    """With a torch that is quick to import, since `python -c` looks in the working directory."""
    (tmp_path / "torch.py").write_text("raise ImportError('no torch here')")

    def doctor(*arguments):
        done = run("doctor", *arguments)
        assert not done.stderr
        return done.returncode, " ".join(done.stdout.split())

    return doctor


def test_it_says_which_method_gives_what_and_why_the_rest_is_missing(driver, doctor):
    driver.set_gpu_count(3)
    driver.set(2, has_gpm=0)
    code, said = doctor()
    assert code == 0
    assert "ok NVML: works, and is used ok nvidia-smi: works, and stands by" in said
    assert "ok GPU 0: NVIDIA Stand-in, driver 580.178.04 By GPM: nvlink/" in said
    assert "Measured as GPU 0 is limited GPU 2" in said
    assert "By sample buffer: energy/joules, power/watts, utilization By" in said
    assert "Missing (Not Supported): GPM Fix: SM and tensor activity need GPM" in said
    assert "limited PyTorch: cannot be imported: ImportError: no torch here Fix:" in said
    assert "runs" not in os.listdir()


def test_it_names_the_privilege_that_a_mig_card_lacks(driver, doctor):
    driver.set_gpu_count(3)
    driver.set_instances(0, {2: "3g.40gb"})
    driver.set_instances(1, {2: "3g.40gb"})
    driver.set(1, has_gpm=0)
    driver.set_instances(2, {})
    driver.state.unprivileged = 1
    code, said = doctor()
    assert code == 0
    assert "Fix: None" not in said
    assert "Fix: Reading the whole card's memory, processes and Xids needs the capability" in said
    assert "NVIDIA_MIG_MONITOR_DEVICES=all and CAP_SYS_ADMIN" in said
    assert "ok GPU 0 MIG 2: NVIDIA Stand-in MIG 3g.40gb" in said
    assert "limited GPU 1 MIG 2" in said
    assert "Fix: It is in MIG mode, and no instance can be seen." in said


def test_it_says_when_the_metrics_port_is_taken(driver, doctor, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as other:
        monkeypatch.setenv("GPUMOND_PROMETHEUS", str(other.getsockname()[1]))
        code, said = doctor()
    assert code == 1
    assert "broken Prometheus: Cannot serve metrics on 127.0.0.1" in said


def test_with_nvml_broken_it_gives_the_fix_and_the_fallback(driver, doctor):
    driver.fail(VERSION_MISMATCH)
    code, said = doctor()
    assert code == 0
    assert "version mismatch Fix: Reboot, or reload the driver" in said.replace(". Fix", " Fix")
    assert "nvidia-smi: works, and is used" in said


def test_what_is_broken_fails_it(driver, doctor):
    driver.fail(GPU_IS_LOST, gpu=1)
    code, said = doctor("--logdir=/dev/null/x")
    assert code == 1
    assert "broken GPU 1: is down" in said
    assert "broken Log directory: Cannot write logs" in said
    driver.remove()
    code, said = doctor()
    assert code == 1
    assert "broken NVML: Driver Not Loaded Fix: Load the driver" in said

import os
import threading

import psutil
import pytest

from gpumond import GpumondError, GPUMonitor
from gpumond.logs.reader import read_run
from tests.support.daemons import is_gone, run, run_python
from tests.support.logs import values
from tests.support.waiting import wait_until


def test_it_logs_within_a_with_block_and_leaves_nothing_behind(driver, tmp_path):
    threads, descriptors = set(threading.enumerate()), psutil.Process().num_fds()
    with GPUMonitor(logdir=tmp_path / "logs", gpus=[1], interval="1h") as monitor:
        assert monitor.logdir == tmp_path / "logs"
    assert set(values(tmp_path / "logs/gpu_1", "memory_used")) == {1001}
    assert not (tmp_path / "logs/gpu_0").exists()
    wait_until(lambda: set(threading.enumerate()) <= threads)
    assert psutil.Process().num_fds() <= descriptors
    assert "daemon/rss_mib" not in next(read_run(tmp_path / "logs/host")).scalars


def test_it_starts_later_and_again(driver, tmp_path, monkeypatch):
    monkeypatch.setenv("GPUMOND_LOGDIR", "elsewhere")
    monitor = GPUMonitor(start_now=False)
    monitor.stop()
    assert not os.listdir()
    for _ in range(2):
        monitor.start()
        monitor.start()
        monitor.stop()
        monitor.stop()
    assert len(os.listdir(tmp_path / "elsewhere/gpu_0")) == 2


def test_without_a_log_directory_it_prints(driver, capsys):
    GPUMonitor(logdir=None, gpus=0).stop()
    assert "GPU 0  util  50%" in capsys.readouterr().out
    assert not os.listdir()


def test_what_is_wrong_is_raised_in_the_caller(driver):
    with pytest.raises(ValueError, match=r"interval 0\.01 is out of range"):
        GPUMonitor(interval=0.01, start_now=False)
    with pytest.raises(GpumondError, match="GPU 5 not found"):
        GPUMonitor(gpus=5)
    with GPUMonitor(), pytest.raises(GpumondError, match=f"PID {os.getpid()}"):
        GPUMonitor()
    driver.remove()
    with pytest.raises(GpumondError, match="Driver Not Loaded"):
        GPUMonitor()


def test_forgetting_stop_neither_hangs_the_exit_nor_loses_samples(driver, tmp_path):
    done = run_python("import gpumond, time; gpumond.GPUMonitor(interval=3600); time.sleep(1)")
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
    assert values(tmp_path / "runs/gpu_0", "health/up") == [1, 1]


def test_the_command_line_does_not_end_the_program_that_it_is_part_of(driver):
    with GPUMonitor():
        assert "part of a program" in run("stop").stderr


def test_a_forked_child_neither_stops_it_nor_keeps_it_alive(driver, tmp_path):
    done = run_python("""
import gpumond, os, psutil, signal, sys, time
from gpumond.logs.reader import read_run
monitor = gpumond.GPUMonitor(interval=0.2)
(helper,) = psutil.Process().children()
if os.fork() == 0:
    sys.exit()  # runs atexit
os.wait()
count = lambda: len(list(read_run(monitor.logdir / "gpu_0")))
target = count() + 3
while count() < target:
    time.sleep(0.05)
if (worker := os.fork()) == 0:
    os.closerange(0, 3)
    time.sleep(200)
    os._exit(0)
print(helper.pid, worker, flush=True)
os.kill(os.getpid(), signal.SIGKILL)
""")
    helper, worker = map(int, done.stdout.split())
    try:
        wait_until(lambda: not psutil.pid_exists(helper) or is_gone(psutil.Process(helper)))
        GPUMonitor().stop()  # the worker does not hold the lock
        assert not is_gone(psutil.Process(worker))
    finally:
        psutil.Process(worker).kill()

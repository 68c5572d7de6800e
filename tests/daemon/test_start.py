"""`gpumond start` on a healthy stand-in driver."""

import fcntl
import os
import shlex
import signal
import subprocess

import pytest

from gpumond.logs import layout
from gpumond.logs.reader import read_header
from tests.standins.driver import uuid_of
from tests.support.daemons import is_gone, run, run_python
from tests.support.logs import points
from tests.support.waiting import wait_until


def test_it_says_what_it_watches_and_logs_each_gpu_under_its_own_number(driver, start, tmp_path):
    driver.set_gpu_count(4)
    logdir = tmp_path / "my 日志 'x'"
    daemon = start("--gpus", "3, 1", "--console", logdir=logdir)
    daemon.next_up(2, gpu=3)
    assert daemon.stop() == 0
    assert sorted(os.listdir(logdir)) == [".gpumond", "gpu_1", "gpu_3", "host"]
    assert {value for _, value in points(logdir / "gpu_3")["memory_used"]} == {1003}
    header = read_header(layout.event_files(logdir / "gpu_3")[0])
    assert (header.gpu_index, header.gpu_uuid, header.source) == (3, uuid_of(3), "nvml")
    assert "Watching 2 GPUs every 0.25 s through NVML" in daemon.output
    assert f"GPU 3  NVIDIA Stand-in  {uuid_of(3)}" in daemon.output
    assert f"tensorboard --logdir {shlex.quote(str(logdir))}\n" in daemon.output
    assert "GPU 1  util  51%  SM  40%  memory   1001 MiB  power  300 W   61 C" in daemon.output


def test_steps_are_the_same_on_every_gpu_and_keep_to_the_schedule(driver, start):
    daemon = start(interval=0.1)
    daemon.next_up(20)
    entries = daemon.entries(0) + daemon.entries(1)
    origins = sorted(entry.wall_time - 0.1 * entry.step for entry in entries)
    assert origins[len(origins) * 3 // 4] - origins[len(origins) // 4] < 0.01
    assert "util" not in daemon.output


@pytest.mark.parametrize("source", ["nvml", "smi"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_it_without_waiting_out_the_interval(driver, start, source, number):
    daemon = start("--source", source, interval="1h")
    daemon.wait(daemon.entries)
    children = daemon.process.children()
    assert daemon.stop(number) == 0
    assert all(map(is_gone, children))
    assert os.listdir(daemon.logdir / ".gpumond") == ["lock"]
    assert "gpumond:" not in daemon.output


@pytest.mark.parametrize("source", ["nvml", "smi"])
def test_the_part_of_an_interval_before_the_end_is_logged(driver, start, source):
    daemon = start("--source", source, "--duration=2", interval="1h")
    assert daemon.popen.wait(60) == 0
    assert [entry.step for entry in daemon.entries()] == [0, 1]
    assert daemon.values("utilization") == pytest.approx([50, 50])
    assert 1 < sum(record["span_s"] for record in daemon.records("sample")) < 30


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["--gpus=0,7"], 2, "GPU 7 not found; this machine has 0-1. Change --gpus."),
        (["--gpus=0,7", "--source=smi"], 2, "GPU 7 not found; this machine has 0-1."),
        (["--gpus=7", "--detach"], 2, "GPU 7 not found"),
        (["--interval=nan"], 2, "--interval 'nan' is not a length of time."),
        (["--interval=0.01"], 2, "from 0.1 s"),
        (["--logdir="], 2, "is not a path"),
        (["--logdir=/dev/null/runs"], 1, "/dev/null is not a directory"),
        (["--logdir=/proc/runs"], 1, "Cannot write logs to /proc/runs"),
        (["--logdir=" + "x" * 300], 1, "Cannot write logs to"),
    ],
)
def test_bad_input_gets_one_line_before_anything_is_created(driver, arguments, code, message):
    done = run("start", *arguments)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (code, "", 1)
    assert message in done.stderr
    assert not os.listdir()


def test_with_no_driver_it_names_the_cause_and_points_to_the_demo(driver):
    driver.remove()
    done = run("start")
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "NVML: Driver Not Loaded. nvidia-smi: the NVIDIA driver is not loaded." in done.stderr
    assert "gpumond demo" in done.stderr
    assert not os.listdir()


def test_a_second_daemon_is_refused_naming_the_first(driver, start):
    first = start()
    first.next_up()
    second = run("start")
    assert second.returncode == 1
    assert f"Another gpumond (PID {first.pid} on " in second.stderr
    first.next_up()
    assert len(layout.event_files(first.logdir / "gpu_0")) == 1


def test_of_several_started_at_once_one_runs(driver, start):
    daemons = [start() for _ in range(3)]
    wait_until(lambda: [daemon.popen.poll() for daemon in daemons].count(1) == 2)
    (winner,) = (daemon for daemon in daemons if daemon.popen.poll() is None)
    winner.next_up()
    assert len(layout.event_files(winner.logdir / "gpu_0")) == 1


@pytest.mark.parametrize("reader_leaves", [False, True], ids=["full", "closed"])
def test_a_console_that_takes_nothing_holds_up_neither_logs_nor_exit(driver, start, reader_leaves):
    driver.set_gpu_count(16)
    daemon = start("--console", interval=0.1, stdout=subprocess.PIPE)
    fcntl.fcntl(daemon.popen.stdout, fcntl.F_SETPIPE_SZ, 4096)
    if reader_leaves:
        daemon.popen.stdout.close()
    daemon.next_up(15)
    assert daemon.stop() == 0


def test_the_daemon_loads_nothing_heavy():
    code = "import sys, gpumond.cli, gpumond.daemon.service; print(*sys.modules)"
    loaded = set(run_python(code).stdout.split())
    assert "gpumond.daemon.core" in loaded
    assert not loaded & {"torch", "numpy", "rich", "pynvml", "gpumond.client"}

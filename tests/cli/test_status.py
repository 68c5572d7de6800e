import io
import json
import os
import signal
import subprocess
import time

import pytest
from rich.console import Console

from gpumond.cli.status_view import render
from gpumond.model.samples import Gpu, Incident, Owner, Process
from gpumond.model.status import DaemonStatus, GpuStatus, ProcessIdentity, Status
from tests.standins.driver import GPU_IS_LOST, UNKNOWN, uuid_of
from tests.support.daemons import COMMAND, environment, run, suspend


def read(*arguments):
    return json.loads(run("status", "--json", *arguments).stdout)


def example():
    owner = Owner("[red]u[/red]", "\x1b[2J:smile:", slurm_job="77", container="abc")
    processes = [Process(5, 900, 0, True, owner, 0, 7300.0), Process(6, None, 40, idle_s=0.0)]
    values = {"health/up": 1, "utilization": 40, "memory_used": 900, "memory/total_mib": 1000}
    history = {"utilization": [0, None, 100], "memory_used": [0, None, 1000]}
    gpus = [
        GpuStatus(Gpu(0, "GPU-a", "NVIDIA H200"), time.time(), values, {}, {}, processes, history),
        GpuStatus(Gpu(1), time.time(), {"health/up": 0}, {}, {}, None, dict.fromkeys(history, [])),  # noqa: RUF024
    ]
    daemon = DaemonStatus(9, ProcessIdentity("boot", 1, 2), False, "runs", 5.0)
    incidents = [Incident("xid", 1, 1e9, "GPU 1 reports Xid 79", 79, 3)]
    return Status("node", time.time(), "nvml", daemon, gpus, incidents, ["GPU 1 is down."])


def test_the_table_shows_everything_and_names_stay_text():
    console = Console(file=io.StringIO(), width=120)
    console.print(render(example(), "_#"))
    lines = [" ".join(line.split()) for line in console.file.getvalue().splitlines()]
    assert lines[0].startswith("node: daemon 9, every 5 s through NVML")
    for expected in (
        "0 H200 40% - 900/1000 - - in use",
        "1 - - - - - - down",
        "0 _ # _ #",
        "0 5 [red]u[/red] \\x1b[2J:smile: 900 0% 2 h Slurm job 77, container abc",
        "0 6 unknown unknown - 40% busy",
        "GPU 1 is down.",
    ):
        assert expected in lines
    assert lines[-1].endswith("GPU 1 reports Xid 79 (3 times)")


def test_a_status_survives_json_and_keys_from_later_versions():
    status = example()
    assert Status.from_json(json.dumps(json.loads(status.to_json()) | {"new": 1})) == status


@pytest.mark.parametrize("content", ["", "[]", '{"daemon": 5}', "\udcff"])
def test_a_damaged_status_means_a_direct_reading(driver, tmp_path, content):
    (tmp_path / "runs/.gpumond").mkdir(parents=True)
    (tmp_path / "runs/.gpumond/status.json").write_text(content, errors="surrogateescape")
    assert read()["daemon"] is None


def test_it_reads_the_daemon_without_touching_the_driver_and_else_reads_directly(driver, start):
    driver.set_processes(0, (4_000_001, 900, 0), (4_000_002, 50, 30))
    daemon = start()
    daemon.next_up()
    driver.fail(GPU_IS_LOST, gpu=1)
    status = daemon.wait(lambda: (status := read())["incidents"] and status)
    assert (status["version"], status["daemon"]["pid"]) == (1, daemon.pid)
    assert status["incidents"][0]["kind"] == "gpu_down"
    assert status["gpus"][1]["values"] == {"health/up": 0}
    first = status["gpus"][0]
    assert first["values"]["pcie/lanes"] == 16  # though it is read only every 5 s
    assert [process["idle_s"] > 0 for process in first["processes"]] == [True, False]
    driver.heal()
    driver.remove()
    assert read()["daemon"]["pid"] == daemon.pid
    driver.heal()
    daemon.kill()
    status = read()
    assert status["daemon"] is None
    assert [gpu["values"]["memory_used"] for gpu in status["gpus"]] == [1000, 1001]


def test_a_daemon_that_cannot_write_its_status_is_named(driver, start):
    daemon = start()
    path = daemon.logdir / ".gpumond/status.json"
    daemon.wait(path.exists)
    suspend(daemon.process)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"wall_time": time.time() - 30}))
    assert read()["faults"][0].startswith(f"Daemon {daemon.pid} runs, but has written no status")


def test_free_gives_the_uuids_of_unused_gpus(driver):
    driver.set_gpu_count(8)
    driver.fail(UNKNOWN, "nvmlDeviceGetMemoryInfo_v2", gpu=7)
    driver.fail(UNKNOWN, "nvmlDeviceGetComputeRunningProcesses_v3", gpu=7)
    for gpu in range(8):
        driver.set(gpu, utilization=0, used_mib=1)
    driver.set(1, utilization=90)
    driver.set(2, used_mib=5000)  # by a process in another container
    driver.set_processes(3, (4_000_001, 0, 0))
    driver.set(4, mig=1)
    driver.fail(GPU_IS_LOST, gpu=5)
    driver.set(6, used_mib=600)
    driver.set_processes(6, (4_000_002, 590, 0, 1))  # a desktop
    assert run("status", "--free").stdout == f"{uuid_of(0)},{uuid_of(6)}\n"
    driver.set_gpu_count(1)
    done = run("status", "--free")
    assert (done.returncode, done.stdout, done.stderr) == (1, "", "Error: No GPU is free.\n")
    assert not os.listdir()


@pytest.mark.parametrize(
    ("flags", "before", "after"), [([], "1000/", "4321/"), (["--json"], "1000", "4321")]
)
def test_watch_stays_live_until_ctrl_c(driver, flags, before, after):
    command = [*COMMAND, "status", "--watch", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment()) as watch:
        assert any(before in line for line in watch.stdout)
        driver.set(0, used_mib=4321)
        assert any(after in line for line in watch.stdout)
        watch.send_signal(signal.SIGINT)
        watch.communicate()
    assert watch.returncode == 0


def test_with_no_daemon_and_no_driver_it_says_so(driver):
    driver.remove()
    done = run("status")
    assert done.returncode == 1
    assert "No NVIDIA GPU can be read" in done.stderr

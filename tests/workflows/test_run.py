import json
import os
import pty
import shlex
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from gpumond.daemon.selection import CudaVisible
from gpumond.model.samples import Gpu
from gpumond.workflows.starting import start_command
from tests.standins.driver import uuid_of
from tests.standins.driver_state import HANG
from tests.support.daemons import COMMAND, environment, run, signal_another_thread
from tests.support.waiting import wait_until

TRAINING = """
import sys
from gpumond.client import timer
for _ in timer.steps(range(20)):
    with timer("forward"):
        pass
print("out", sys.argv[1:])
"""

# Names each signal that it gets, and ends at SIGUSR2.
LISTENER = """
import os, signal
wanted = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR2}
signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
print("ready", os.isatty(0), flush=True)
while (number := signal.sigwait(wanted)) != signal.SIGUSR2:
    print(number.name, flush=True)
"""


def python(source):
    Path("train.py").write_text(textwrap.dedent(source))
    return sys.executable, "train.py"


def own_directories():
    return sorted(Path("runs/jobs").iterdir())


def test_it_monitors_a_command_and_then_reports(driver):
    done = run("run", *python(TRAINING), "--json", "--", "-x")
    assert (done.returncode, done.stdout) == (0, "out ['--json', '--', '-x']\n")
    (directory,) = own_directories()
    assert {"gpu_0", "gpu_1", "host", "jobs"} <= {path.name for path in directory.iterdir()}
    assert "\nWhere the time went\n" in done.stderr
    assert done.stderr.endswith(f"View with: tensorboard --logdir {directory.absolute()}\n")
    assert json.loads(run("report", "--json").stdout)["job"]["ranks"][0]["steps"] == 20


def test_jobs_that_each_see_one_gpu_never_collide(driver):
    command = [*COMMAND, "run", "--", "true"]
    jobs = [
        subprocess.Popen(command, env=environment(CUDA_VISIBLE_DEVICES=visible))
        for visible in ("0", uuid_of(1)[:12])
    ]
    assert [job.wait(200) for job in jobs] == [0, 0]
    watched = [[path.name for path in directory.glob("gpu_*")] for directory in own_directories()]
    assert sorted(watched) == [["gpu_0"], ["gpu_1"]]


@pytest.mark.parametrize(
    ("variables", "names", "indices"),
    [
        ({"CUDA_VISIBLE_DEVICES": "2, 0"}, "AAA", [0, 2]),
        ({"CUDA_VISIBLE_DEVICES": "1,7,2"}, "AAA", [1]),
        ({"CUDA_VISIBLE_DEVICES": "0,-1,2"}, "AAA", [0]),
        ({"CUDA_VISIBLE_DEVICES": "MIG-1234"}, "AAA", [0, 1, 2]),
        ({"CUDA_VISIBLE_DEVICES": "0"}, "ABA", [0, 1, 2]),
        ({"CUDA_VISIBLE_DEVICES": "0", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, "ABA", [0]),
        ({"CUDA_VISIBLE_DEVICES": uuid_of(1)}, "ABA", [1]),
    ],
)
def test_the_gpus_that_cuda_would_show(variables, names, indices):
    gpus = [Gpu(index, uuid_of(index), name) for index, name in enumerate(names)]
    assert [gpu.index for gpu in CudaVisible.from_environ(variables).among(gpus)] == indices


@pytest.mark.parametrize(
    ("command", "status"),
    [
        (("sh", "-c", "exit 3"), 3),
        (("sh", "-c", "kill -9 $$"), 137),
        (("none such",), 127),
        (("/",), 126),
    ],
)
def test_it_ends_as_the_command_did(driver, command, status):
    done = run("run", "--", *command)
    assert done.returncode == status
    assert "Traceback" not in done.stderr
    assert ("The command ended with" in done.stderr) == (status in (3, 137))
    assert "Healthy" not in done.stderr
    assert ("Time it with" in done.stderr) == (status == 0)


@pytest.mark.parametrize("script", ["train.py", "./train.py"])
def test_a_script_without_its_python_is_told_so(driver, script):
    Path("train.py").touch()
    assert f"Give `-- python {script} --lr 1`" in run("run", "--", script, "--lr", "1").stderr


@pytest.mark.parametrize(
    ("end", "error"),
    [("sys.exit(3)", "status 3"), ("import os; os.kill(os.getpid(), 9)", "signal 9 (Killed)")],
)
@pytest.mark.parametrize("has_driver", [True, False])
def test_a_later_report_and_the_gate_know_that_the_command_failed(driver, has_driver, end, error):
    if not has_driver:
        driver.remove()
    run("run", *python(f"{TRAINING}timer.flush(); {end}"))
    report = json.loads(run("report", "--json").stdout)
    assert (report["job"]["state"], report["job"]["error"]) == ("failed", error)
    assert report["verdict"].startswith(f"The command ended with {error}.")
    assert report["skipped"] == []
    assert "B did not finish" in run("compare", "runs", "runs", "--fail-above", 50).stderr
    assert run("export", "--csv", "all.csv").returncode == 0


def test_a_commands_failure_is_that_of_its_last_job_alone(driver):
    train = shlex.join(python(TRAINING))
    run("run", "sh", "-c", f"GPUMOND_RUN=first {train}; GPUMOND_RUN=last {train}; false")
    run("run", "sh", "-c", f"GPUMOND_RUN=later {train}")
    jobs = [run("report", "--json", "--run", name).stdout for name in ("first", "last", "later")]
    assert [json.loads(job)["job"]["state"] for job in jobs] == ["finished", "failed", "finished"]

    failed, later = own_directories()
    ended = json.loads(jobs[1])["job"]["ended"] + 0.001
    for arguments in [("command", f"../{later.name}", "."), (".", "--until", ended)]:
        done = run("report", *arguments, "--run", "last", "--json", cwd=failed)
        assert json.loads(done.stdout)["job"]["state"] == "failed"


@pytest.mark.parametrize("fault", ["no driver", "hung driver", "no GPU", "no directory"])
def test_a_fault_of_the_monitor_never_stops_the_command(driver, fault):
    if fault == "no driver":
        driver.remove()
    elif fault == "hung driver":
        driver.script_smi(mode="hang")
        driver.fail(HANG)
    elif fault == "no directory":
        Path("runs").touch()
    variables = {"CUDA_VISIBLE_DEVICES": ""} if fault == "no GPU" else {}
    done = run("run", "--", *python(TRAINING), env=variables)
    assert (done.returncode, done.stdout) == (0, "out []\n")
    assert done.stderr.startswith(("gpumond: No GPU is monitored.", "gpumond: The monitor is slow"))
    assert ("  A step  " in done.stderr) == (fault != "no directory")


def test_with_nothing_to_log_it_leaves_nothing(driver):
    driver.remove()
    assert "Nothing was logged" in run("run", "true").stderr
    assert own_directories() == []


@pytest.mark.parametrize("send", [os.kill, os.killpg, signal_another_thread])
def test_each_signal_reaches_the_command_once(driver, send):
    command = [*COMMAND, "run", "--", *python(LISTENER)]
    options = {"stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(command, env=environment(), **options) as process:
        try:
            assert process.stdout.readline().startswith("ready")
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                send(process.pid, number)
                assert process.stdout.readline() == f"{number.name}\n"
            os.kill(process.pid, signal.SIGUSR2)
            assert process.stdout.read() == ""
        except BaseException:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    assert process.returncode == 0


def test_the_command_has_the_terminal_and_ctrl_c_ends_a_shells_loop(driver):
    program = python("import time; print('got', input(), flush=True); time.sleep(200)")
    ours, theirs = pty.openpty()
    command = ["setsid", "--ctty", *COMMAND, "run", "--", *program]
    seen = bytearray()

    def shows(text):
        seen.extend(os.read(ours, 1 << 16))
        return text in seen

    with subprocess.Popen(
        command, env=environment(), stdin=theirs, stdout=theirs, stderr=theirs
    ) as job:
        os.write(ours, b"hello\n")
        wait_until(lambda: shows(b"got hello"))
        os.write(ours, b"\x03")
        wait_until(lambda: shows(b"View with: tensorboard"))
    assert job.returncode == -signal.SIGINT
    assert seen.count(b"KeyboardInterrupt") == 1
    os.close(ours)
    os.close(theirs)


@pytest.mark.parametrize(
    ("has_driver", "command", "error"),
    [
        (True, (sys.executable, "-c", "import no_such_module"), "status 1"),
        (False, (sys.executable, "-c", "import no_such_module"), "status 1"),
        (False, ("none such",), "status 127"),
        (True, ("true",), None),
        (False, ("sh", "-c", "kill -9 $PPID"), None),
    ],
)
def test_the_latest_run_is_the_latest_command(driver, has_driver, command, error):
    if not has_driver:
        driver.remove()
    run("run", *python(TRAINING))
    Path("baseline.json").write_text(run("report", "--json").stdout)
    run("run", "--", *command)
    report = json.loads(run("report", "--json").stdout)
    (earlier,) = report["other_jobs"]
    assert (report["job"], report["command"]["error"]) == (None, error)
    assert report["command"]["name"] in [directory.name for directory in own_directories()]
    said = f"The command ended with {error} before" if error else "The latest command has timed no"
    assert run("report").stdout.startswith(said)
    gate = run("compare", "baseline.json", "runs", "--fail-above", 5)
    assert (gate.returncode, "has timed no region" in gate.stderr) == (1, True)
    for choice in ("--run", earlier["name"]), ("--until", earlier["ended"] + 0.001):
        assert json.loads(run("report", "--json", *choice).stdout)["job"]["state"] == "finished"


def script(content, name="go"):
    Path(name).write_bytes(content)
    Path(name).chmod(0o755)


@pytest.mark.parametrize("typed", ["./go", "go"])
def test_a_script_without_a_shebang_runs_as_in_a_shell(driver, tmp_path, typed):
    script(b'echo "$#:$1"\nexit 3\n')
    done = run(
        "run", "--", typed, "a b; $c", "-x", env={"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    )
    assert (done.returncode, done.stdout) == (3, "2:a b; $c\n")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\x7fELF\0\0\0\necho no", "Exec format error"),
        (b"#!/bin/sh\r\necho no\r\n", "its lines end as on Windows"),
        (b"#!/none/python\n", "its interpreter, /none/python, does not exist"),
    ],
)
def test_a_file_that_no_shell_would_run_gets_its_cause(content, cause):
    script(content)
    with pytest.raises(OSError, match=cause):
        start_command(["./go"], os.environ)

"""`gpumond run` reaches each Python of a command, and leaves alone those that do not train."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import textwrap
from pathlib import Path

import pytest

from gpumond.startup.sitecustomize import FOLDER
from gpumond.workflows.hooking import hook_variables
from tests.client.support import ROOT, calls, run_program, runs, torchrun
from tests.support.daemons import run

TRAINING = """
    import time, torch
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    for x in torch.utils.data.DataLoader(torch.ones(40, 2), batch_size=2):
        model(x).sum().backward()
        optimizer.step()
        time.sleep(0.06)
"""


def write(name, source):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(textwrap.dedent(source))


def test_an_unedited_module_behind_a_shell_script(driver):
    write("trainer/__main__.py", TRAINING)
    done = run("run", "--", "sh", "-c", f"{sys.executable} -m trainer")
    assert done.returncode == 0
    assert "A step is an update by the optimizer." in run("report", "--full").stdout
    report = json.loads(run("report", "--json").stdout)
    job = report["job"]
    assert (job["ranks"][0]["steps"], job["steps_found_by"]) == (20, "optimizer")
    assert job["throughput"]["samples"]["total"] == 40
    assert [row["name"] for row in report["usage"]["accounts"]] == ["GPU 0", "GPU 1"]


@pytest.mark.parametrize(("flags", "variables"), [(["--no-auto"], {}), ([], {"GPUMOND_AUTO": "0"})])
def test_it_can_be_turned_off(flags, variables):
    write("torch.py", "")
    command = [
        "--",
        sys.executable,
        "-c",
        "import sys, torch; print('gpumond.client' in sys.modules)",
    ]
    assert run("run", *command).stdout == "True\n"
    assert run("run", *flags, *command, env=variables).stdout == "False\n"


def test_a_python_without_torch_gets_nothing_and_keeps_its_own_sitecustomize():
    write("own/sitecustomize.py", "print('own')")
    program = """import sys, threading, sitecustomize
print(sorted(sys.modules), sys.path, threading.active_count(), sitecustomize.__file__)"""
    outputs = []
    for path in ("own", os.pathsep.join([FOLDER, "own"])):
        done = subprocess.run(
            [sys.executable, "-B", "-c", program],
            env=os.environ | {"PYTHONPATH": path},
            capture_output=True,
            text=True,
        )
        outputs.append((done.stdout, done.stderr))
    assert outputs[0] == outputs[1]
    assert outputs[0][0].startswith("own\n")
    assert sorted(os.listdir()) == ["own"]


def test_a_python_that_lacks_gpumond_runs_and_is_told_of_once():
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "other"], check=True)
    write("torch.py", "")
    python = Path("other/bin/python").absolute()
    twice = f"for n in 1 2; do {python} -c 'import torch; print(7)'; done; exit 3"
    done = run("run", "--", "sh", "-c", "PYTHONPATH=$GPUMOND_STARTUP; " + twice)
    assert (done.returncode, done.stdout) == (3, "7\n7\n")
    assert done.stderr.count(f"Run: {python} -m pip install") == 1


@pytest.mark.parametrize("name", ["python2.7", "python3.6", "python3.9"])
def test_a_python_that_is_too_old_runs_and_is_told_of(name):
    pyenv = Path.home().glob(f".pyenv/versions/{name[6:]}.*/bin/python")
    if (python := next(pyenv, None) or shutil.which(name)) is None:
        pytest.skip(f"needs {name}")
    write("torch.py", "value = 7")
    done = run("run", "--", str(python), "-B", "-c", "import torch; print(torch.value)")
    assert (done.returncode, done.stdout) == (0, "7\n")
    assert done.stderr.count("is too old to be timed") == 1


def test_a_script_that_sets_pythonpath_anew_is_reached_by_the_installed_file(tmp_path):
    write("train.py", f"import site; site.addpackage({FOLDER!r}, 'gpumond.pth', None)\n")
    if (Path(sysconfig.get_path("purelib")) / "gpumond.pth").exists():
        write("train.py", "")
    with Path("train.py").open("a") as file:
        file.write(textwrap.dedent(TRAINING).replace("0.06", "0"))
    variables = {**os.environ, **hook_variables(), "PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, "train.py"], env=variables, check=True)
    assert [calls(each)["step"] for each in runs(tmp_path / "runs").values()] == [20]


RANKS = """
    import os, torch, torch.distributed as dist
    def train(rank=None):
        if rank is None:
            dist.init_process_group("gloo")
        else:
            dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        optimizer = torch.optim.SGD(model.parameters(), lr=0)
        for number, x in enumerate(torch.utils.data.DataLoader(torch.ones(24, 2), batch_size=2)):
            if number % 2 == 0:
                with model.no_sync():
                    model(x).sum().backward()
                continue
            model(x).sum().backward()
            optimizer.step()
        dist.destroy_process_group()
    if __name__ == "__main__":
        train() if "RANK" in os.environ else torch.multiprocessing.spawn(train, nprocs=2)
"""


@pytest.mark.parametrize("launcher", [torchrun(2), ()], ids=["torchrun", "spawn"])
def test_each_rank_is_timed_and_its_launcher_is_not(launcher, tmp_path):
    run_program(RANKS, launcher=launcher, hooked=True, GLOO_SOCKET_IFNAME="lo")
    expected = {"data": 12, "forward": 12, "backward": 12, "optimizer": 6, "step": 6}
    found = {name: calls(each) for name, each in runs(tmp_path / "runs").items()}
    assert found == {"rank0-cpu": expected, "rank1-cpu": expected}


def test_scripts_run_leaves_python_to_be_the_user_s_own():
    for name in ("scripts/run", "scripts/environment.sh", "pyproject.toml"):
        write(name, (ROOT / name).read_text())
    checksum = subprocess.check_output("cksum <pyproject.toml", shell=True, text=True).strip()
    Path(".venv").mkdir()
    write(".venv/bin/gpumond", '#!/bin/sh\necho "$PATH"')
    Path(".venv/bin/gpumond").chmod(0o755)
    has_gpu = [*Path("/dev").glob("nvidia[0-9]*")] or Path("/proc/driver/nvidia").exists()
    write(".venv/installed", f"{Path.cwd()} {'[torch]' if has_gpu else ''} {checksum}")
    path = subprocess.check_output(["bash", "scripts/run", "run", "--", "python"], text=True)
    assert path == os.environ["PATH"] + "\n"

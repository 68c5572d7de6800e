"""`start --detach`, `stop`, systemd, and sharing a machine."""

import contextlib
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from gpumond.daemon.state import start_ticks
from gpumond.logs.reader import read_run
from tests.standins.driver import GPU_IS_LOST
from tests.support.daemons import COMMAND, is_gone, run
from tests.support.waiting import wait_until

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root to act for other users")
ONE_USER, ANOTHER = 60001, 60002


@pytest.fixture
def detach():
    started = []

    def detach(*arguments):
        done = run("start", "--detach", "--interval=0.25", *arguments)
        assert done.returncode == 0, done.stderr
        started.append(psutil.Process(int(re.search(r"as PID (\d+)", done.stdout)[1])))
        return started[-1]

    yield detach
    for process in started:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def test_detach_returns_once_sampling_works_and_stop_leaves_nothing(driver, detach, tmp_path):
    daemon = detach()
    assert os.getsid(daemon.pid) == daemon.pid
    wait_until(lambda: list(read_run(tmp_path / "runs/gpu_1")))
    log = tmp_path / "runs/.gpumond/daemon.log"
    wait_until(lambda: log.exists() and f"Started as PID {daemon.pid}." in log.read_text())
    driver.fail(GPU_IS_LOST, gpu=1)
    wait_until(lambda: "GPU 1 is down: GPU is lost." in log.read_text())
    family = [daemon, *daemon.children()]
    done = run("stop")
    assert (done.returncode, done.stdout) == (0, f"Stopped PID {daemon.pid}.\n")
    assert all(map(is_gone, family))
    assert "No daemon is writing to" in run("stop").stderr


def test_detach_fails_with_the_cause(driver):
    driver.remove()
    done = run("start", "--detach")
    assert done.returncode == 1
    assert "Driver Not Loaded" in done.stderr


def test_a_daemon_that_waits_for_the_driver_can_be_seen_and_stopped(driver, detach):
    driver.remove()
    daemon = detach("--wait")
    wait_until(lambda: "Waiting for the NVIDIA driver" in run("status").stdout)
    assert run("stop").returncode == 0
    assert is_gone(daemon)


@pytest.fixture
def bystander(driver, start):
    """A process that is no daemon, and a function that makes the status name it."""
    daemon = start()
    path = daemon.logdir / ".gpumond/status.json"
    daemon.wait(path.exists)
    daemon.kill()
    status = json.loads(path.read_text())

    def name_it(**changes):
        status["daemon"]["pid"] = process.pid
        status["daemon"]["identity"].update(changes)
        path.write_text(json.dumps(status))
        return path

    with subprocess.Popen(["sleep", "600"]) as process:
        yield process, name_it
        assert process.poll() is None
        process.kill()


def test_a_reused_pid_is_never_signalled(bystander):
    _, name_it = bystander
    name_it()
    assert "No daemon is writing to" in run("stop").stderr


def test_the_status_of_a_killed_container_does_not_block_a_restart(bystander, start):
    _, name_it = bystander
    name_it(pid_namespace=1)
    start().next_up()


def test_stop_needs_no_other_setting_to_be_good_and_no_working_directory(driver, start, tmp_path):
    daemon = start()
    daemon.wait((daemon.logdir / ".gpumond/status.json").exists)
    (tmp_path / "gone").mkdir()
    os.chdir("gone")
    (tmp_path / "gone").rmdir()
    assert "working directory has been deleted" in run("stop").stderr
    assert run("stop", "--logdir", daemon.logdir, env={"GPUMOND_INTERVAL": "x"}).returncode == 0


def test_a_service_that_sees_another_boot_id_can_be_stopped(driver, start):
    sandboxed = (
        "import gpumond.cli, gpumond.daemon.state as p; p._boot_id = str; gpumond.cli.main()"
    )
    daemon = start(command=[sys.executable, "-c", sandboxed])
    daemon.wait((daemon.logdir / ".gpumond/status.json").exists)
    assert run("stop").returncode == daemon.popen.wait(60) == 0


@as_root
def test_another_users_status_cannot_point_root_at_a_process(bystander):
    process, name_it = bystander
    os.chown(name_it(start_ticks=start_ticks(process.pid)), ONE_USER, ONE_USER)
    assert "did not write the status" in run("stop").stderr


@pytest.mark.parametrize("abstract", [False, True])
def test_systemd_hears_of_readiness_progress_and_stopping(driver, start, abstract):
    name = f"@gpumond-test-{os.getpid()}" if abstract else "notify"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(name.replace("@", "\0"))
        systemd.settimeout(60)
        daemon = start(env={"NOTIFY_SOCKET": name, "WATCHDOG_USEC": "400000"})
        heard = list(iter(lambda: systemd.recv(999), b"READY=1"))
        assert b"STATUS=Watching 2 GPUs every 0.25 s" in heard
        assert [systemd.recv(999) for _ in range(3)] == [b"WATCHDOG=1"] * 3
        assert "NOTIFY_SOCKET" not in daemon.process.children()[0].environ()
        daemon.popen.terminate()
        assert set(iter(lambda: systemd.recv(999), b"STOPPING=1")) <= {b"WATCHDOG=1"}


def test_the_watchdog_starves_while_the_daemons_own_thread_is_stuck(driver, start):
    stuck_on_demand = """
import os, time
from gpumond.cli import main
from gpumond.sinks.status import StatusSink
write = StatusSink.write
def write_or_stick(self, sample):
    if os.path.exists("stick"):
        print("stuck", flush=True)
        time.sleep(600)
    write(self, sample)
StatusSink.write = write_or_stick
main()
"""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind("notify")
        environment = {"NOTIFY_SOCKET": "notify", "WATCHDOG_USEC": "400000"}
        daemon = start(command=[sys.executable, "-c", stuck_on_demand], env=environment)
        daemon.next_up()
        Path("stick").touch()
        daemon.wait_for_text("stuck")
        systemd.setblocking(False)
        with contextlib.suppress(BlockingIOError):
            while systemd.recv(999):
                pass
        systemd.settimeout(1.5)
        with pytest.raises(TimeoutError):
            systemd.recv(999)


def as_user(uid, code, *arguments):
    """Imports first, since this interpreter may be in a directory that only root can enter."""
    prelude = """
import os, sys, encodings.idna, encodings.unicode_escape
import gpumond.cli, gpumond.daemon.control, gpumond.daemon.service, gpumond.workflows.status
import gpumond.cli.status_view
from gpumond.client import timer
with timer(): pass
"""
    # Only the effective IDs change, and file access keeps to them.
    switch = f"os.setgroups([]); os.setegid({uid}); os.seteuid({uid})\n"
    return run("-c", prelude + switch + code, *arguments, command=[sys.executable], cwd="/")


@pytest.fixture
def public_directory():
    path = Path(tempfile.mkdtemp())
    path.chmod(0o755)
    yield path
    shutil.rmtree(path)


@as_root
def test_on_a_shared_machine_users_see_all_and_harm_nothing(driver, start, public_directory):
    daemon = start("--share-jobs", logdir=public_directory)
    daemon.next_up()
    jobs = public_directory / "jobs"
    daemon.wait(lambda: jobs.exists() and jobs.stat().st_mode & 0o7777 == 0o1777)
    train = "timer.configure(logdir=sys.argv[1], run=sys.argv[2])\nwith timer('x'): pass"
    for uid, job in ((ONE_USER, "a"), (ANOTHER, "b")):
        done = as_user(uid, train, public_directory, job)
        assert [path.stat().st_uid for path in jobs.glob(f"{job}*/*/*tfevents*")] == [uid], done
    ours = [p for p in public_directory.rglob("*") if "tfevents" in p.name]
    ours = [p for p in ours if p.stat().st_uid != ANOTHER]
    attempts = """
for path in sys.argv[1:]:
    folder = os.path.dirname(path)
    for harm in (
        lambda: os.unlink(path),
        lambda: open(path, "a"),
        lambda: os.symlink("/", path + ".link"),
        lambda: os.rename(folder, folder + ".moved"),
    ):
        try:
            harm()
            print("harmed", path)
        except PermissionError:
            pass
"""
    done = as_user(ANOTHER, attempts, *ours)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
    command = "gpumond.cli.main(sys.argv[1:])"
    seen = as_user(ANOTHER, command, "status", "--json", "--logdir", public_directory)
    assert json.loads(seen.stdout)["daemon"]["pid"] == daemon.pid
    refused = as_user(ANOTHER, command, "stop", "--logdir", public_directory)
    assert "belongs to root" in refused.stderr
    daemon.next_up()


def test_jobs_stays_private_unless_asked_and_a_planted_lock_is_not_followed(
    driver, start, tmp_path
):
    daemon = start()
    daemon.next_up()
    daemon.stop()
    assert not (daemon.logdir / "jobs").exists()
    lock = daemon.logdir / ".gpumond/lock"
    assert lock.stat().st_mode & 0o077 == 0
    lock.unlink()
    lock.symlink_to(tmp_path / "victim")
    assert run("start").returncode == 1
    assert not (tmp_path / "victim").exists()


def test_detached_with_no_standard_streams_it_still_hears_sigterm(driver):
    shell = ["sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh", *COMMAND]
    flags = "--detach", "--interval=0.25", "--duration=200"
    assert run("start", *flags, command=shell).returncode == 0
    wait_until(lambda: len(list(read_run(Path("runs/gpu_0")))) > 4)  # it has detached by then
    daemon = psutil.Process(json.loads(run("status", "--json").stdout)["daemon"]["pid"])
    try:
        daemon.terminate()
        wait_until(lambda: is_gone(daemon))
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            daemon.kill()

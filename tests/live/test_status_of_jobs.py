import json
import signal
import subprocess
import threading
from pathlib import Path

from gpumond.logs.live.scanner import JobScanner
from gpumond.model.points import Ending
from gpumond.workflows import status
from tests.support.daemons import COMMAND, environment, run
from tests.support.jobs import MOVING, STUCK, WAITING, Rank, log_job


def test_jobs_are_shown_beside_the_gpus_with_no_daemon(driver):
    log_job("runs", [WAITING, STUCK], "[red]\x1b[2J")
    lines = [" ".join(line.split()) for line in run("status").stdout.splitlines()]
    assert "a direct reading" in lines[0]
    assert lines[-4] == "Job User Ranks Step Step ms Data ms Per second Quiet State"
    assert lines[-3].startswith("[red]\\x1b[2J ")
    assert lines[-3].endswith(" 2 1,204 250 10.0 256 samples 6 min hung: rank 1")
    assert lines[-1].startswith("[red]\\x1b[2J: Rank 1 has been in load_shard (data.py:88)")


def test_jobs_are_shown_with_no_gpu_and_with_neither_it_fails(driver):
    driver.remove()
    rank = Rank("runs").log(MOVING)
    shown = json.loads(run("status", "--json").stdout)
    (job,) = shown["jobs"]
    assert {"name": "gpt", "state": "running", "step": 1204, "step_ms": 250}.items() <= job.items()
    assert {"rank": 0, "step": 1204, "region": "forward"}.items() <= job["ranks"][0].items()
    assert (shown["gpus"], shown["faults"][0][:25]) == ([], "No NVIDIA GPU can be read")
    rank.log(Ending())
    done = run("status")
    assert (done.returncode, done.stderr[-19:]) == (1, "No job is running.\n")


def test_watch_follows_a_job_from_before_its_start_to_its_end(driver):
    driver.remove()
    Path("runs/jobs").mkdir(parents=True)
    command = [*COMMAND, "status", "--watch", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment()) as watch:
        states = ([job["state"] for job in json.loads(line)["jobs"]] for line in watch.stdout)
        try:
            rank = Rank("runs")
            assert next(states) == []
            for value, expected in ((STUCK, ["hung"]), (Ending(), [])):
                rank.log(value)
                assert expected in states
        finally:
            watch.send_signal(signal.SIGINT)
            watch.communicate()


def test_a_stalled_disk_is_named_and_not_waited_for(driver, monkeypatch, tmp_path):
    released = threading.Event()
    real = JobScanner.scan
    monkeypatch.setattr(JobScanner, "scan", lambda self: released.wait() and real(self))
    monkeypatch.setattr(status, "_SLOW_DISK_S", 0.01)
    reader = status.StatusReader(tmp_path)
    try:
        shown = reader.read()
    finally:
        released.set()
        reader.close()
    assert len(shown.gpus) == 2
    assert shown.faults == ["The jobs' logs could not be read in 0.01 s. Is the disk stalled?"]

"""What `gpumond run` does when its job hangs. scripts/hangs tries each fault on four ranks."""

import contextlib
import os
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from gpumond.model.health.job_status import JobStatus
from gpumond.workflows.command_processes import MARK_VARIABLE, CommandProcesses
from gpumond.workflows.hang_watch import HangWatch
from tests.support.daemons import COMMAND, environment, is_gone, run
from tests.support.waiting import wait_until

RUNNING = JobStatus("gpt", "u1", "runs/jobs/gpt", 0.0, "running")
HUNG = replace(RUNNING, state="hung", cause="stuck_loader", rank=2, note="Rank 2 is stuck.")

# It hangs until a line comes.
TRAINING = """
import sys
from gpumond.client import timer
timer.configure(hang_after=1)
for step in timer.steps(range(10)):
    if step == 5:
        sys.stdin.readline()
"""

# Each child prints its PID once it is as hard to end as it gets.
FAMILY = """
setsid sh -c 'trap "" TERM; echo $$; exec sleep 600' &
sh -c 'trap "touch saved; exit" TERM; echo $$; kill -STOP $$; while :; do sleep 0.1; done' &
(setsid sh -c 'echo $$; exec sleep 600' &)
env -i /bin/sh -c 'echo $$; exec sleep 600' &
wait
"""


def reviewed(looks, stop_on_hang=True):
    said = []
    watch = HangWatch(Path("my runs"), said.append, stop_on_hang, lambda: None)
    return [watch.review([job]) for job in looks], said


def test_a_hang_counts_from_its_second_look_and_is_said_once():
    verdicts, said = reviewed([HUNG, RUNNING, HUNG, HUNG, HUNG, RUNNING], stop_on_hang=False)
    assert verdicts == [False, False, False, True, True, False]
    assert said == [
        "The job hangs. Rank 2 is stuck. For more: gpumond report 'my runs'",
        "The job has gone on.",
    ]


def test_a_missing_rank_is_said_and_stops_nothing():
    verdicts, (message,) = reviewed([replace(HUNG, state="waiting", cause="missing_rank")] * 3)
    assert not any(verdicts)
    assert message.endswith("may be at work on another host, so the command is not stopped.")


def test_silence_is_no_hang_while_the_disk_fails_or_just_after(tmp_path):
    silent, said = replace(HUNG, cause="silent_rank"), []
    (disk := tmp_path / "disk").mkdir()
    watch = HangWatch(disk, said.append, True, lambda: None)
    assert watch.believable([silent]) == [silent]
    disk.rmdir()
    assert watch.believable([silent, HUNG]) == watch.believable([silent, HUNG]) == [HUNG]
    disk.mkdir()
    assert watch.believable([silent]) == []
    assert said == [f"{disk} takes no writes, so silence is not taken for a hang."]


def test_stopped_deaf_and_orphaned_processes_all_end_and_no_others():
    processes = CommandProcesses()
    variables = os.environ | {MARK_VARIABLE: processes.mark}
    with (
        subprocess.Popen(["sh", "-c", FAMILY], env=variables, stdout=subprocess.PIPE) as shell,
        subprocess.Popen(["cat"], stdin=subprocess.PIPE) as bystander,
    ):
        processes.add(shell.pid)
        family = [psutil.Process(int(shell.stdout.readline())) for _ in range(4)]
        try:
            wait_until(lambda: any(each.status() == psutil.STATUS_STOPPED for each in family))
            assert processes.end(grace_s=2) == []
            assert all(map(is_gone, family))
        finally:
            for process in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        assert (shell.wait(), bystander.poll()) == (-signal.SIGTERM, None)
    assert Path("saved").exists()


@pytest.fixture
def hanging(driver):
    Path("train.py").write_text(TRAINING)

    @contextlib.contextmanager
    def start(*flags):
        command = [*COMMAND, "run", *flags, "--", sys.executable, "train.py"]
        pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen(command, env=environment(), text=True, **pipes) as process:
            message = next(line for line in process.stderr if "The job hangs" in line)
            assert message.startswith("gpumond: The job hangs. The run has been at train.py:7 for")
            yield process

    return start


def test_by_default_it_only_says_so(hanging):
    with hanging() as process:
        rest = process.communicate("\n")[1]
    assert process.returncode == 0, rest


def test_stop_on_hang_exits_124_and_the_report_tells_of_the_hang(hanging):
    with hanging("--stop-on-hang") as process:
        rest = process.stderr.read()
    assert process.returncode == 124
    assert rest.startswith("gpumond: Ending the command, as --stop-on-hang asks.\n")
    assert "[hang]" in rest


def test_stop_on_hang_keeps_the_status_of_a_command_that_does_not_hang(driver):
    assert run("run", "--stop-on-hang", "--", "sh", "-c", "exit 3").returncode == 3

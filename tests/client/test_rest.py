"""Processes that live on after their work keep their data, and are not taken for dead."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from gpumond.logs.reader import read_run
from gpumond.logs.records import job_records
from gpumond.model.points import Ending
from tests.client.support import ROOT, calls, only_run, run_program, runs
from tests.support.waiting import wait_until

POOL = """
    import multiprocessing, os, signal, time
    from gpumond.client import Timer, timer

    def loop(_):
        with timer("trial"):
            for _ in timer.steps(range(20)):
                pass
            with timer("save"):
                time.sleep(0.4)

    def stepping(_):
        for _ in range(20):
            timer.step()

    def evaluating(_):
        with timer.phase("eval"):
            list(timer.steps(range(20)))

    def daemon(is_done):
        loop(0)
        is_done.set()
        time.sleep(600)

    if os.environ.get("EARLY"):
        with timer("import"):
            pass

    def own_timer(_):
        with Timer(logdir=None) as own:
            own.step()

    def dies(_):
        for n in timer.steps(range(20)):
            if n == 10:
                time.sleep(0.7)
                timer.flush()
                os.kill(os.getpid(), signal.SIGKILL)

    if __name__ == "__main__":
        with multiprocessing.get_context(os.environ["METHOD"]).Pool(1) as pool:
            {}
"""


def has_ended(run):
    values = [value for entry in read_run(run) for value in job_records.decode(entry)]
    return values[-1:] == [Ending()]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_all_of_a_task_is_on_disk_before_the_pool_is_terminated(logdir, method):
    run_program(POOL.format("pool.map(loop, [0, 1], 1)"), METHOD=method)
    run = only_run(logdir)
    assert calls(run) == {"trial/data": 40, "trial/step": 40, "trial/save": 2, "trial": 2}
    assert has_ended(run)


def test_a_task_without_training_steps_is_on_disk_too(logdir):
    run_program(POOL.format("pool.map(evaluating, [0, 1], 1)"), METHOD="fork")
    assert calls(only_run(logdir))["eval/step"] == 40


def test_a_worker_that_timed_its_import_inherits_and_is_written(logdir):
    source = POOL.format("pool.map(loop, [0])").replace(
        "        with multiprocessing",
        '        timer.configure(run="late")\n        with multiprocessing',
    )
    run_program(source, METHOD="spawn", EARLY="1")
    assert calls(only_run(logdir / "jobs/late"))["trial/step"] == 20


def test_a_daemon_process_s_loop_is_on_disk_when_it_is_terminated(logdir):
    start = "multiprocessing.Process(target=daemon, args=[done], daemon=True).start()"
    run_program(POOL.format(f"done = multiprocessing.Event(); {start}; done.wait()"), METHOD="fork")
    assert calls(only_run(logdir))["trial/step"] == 20


def test_a_task_s_last_step_ends_with_it(logdir):
    run_program(POOL.format("pool.map(stepping, [0])"), METHOD="fork")
    assert calls(only_run(logdir)) == {"step": 20}
    assert has_ended(only_run(logdir))


def test_each_of_many_tasks_may_have_a_timer():
    out, err = run_program(
        POOL.format("print(len(pool.map(own_timer, range(1100), 1)))"), METHOD="fork"
    )
    assert (out, err) == ("1100\n", "")


def test_a_worker_that_is_killed_in_its_second_task_has_not_ended(logdir):
    wait = "(worker,) = multiprocessing.active_children(); pool.map(loop, [0]); "
    wait += "pool.map_async(dies, [0]); os.waitpid(worker.pid, os.WNOHANG); worker.join()"
    run_program(POOL.format(wait), METHOD="fork")
    assert not has_ended(only_run(logdir))


def test_a_prompt_rests_until_a_region_begins(logdir):
    os.mkfifo("go")
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}

    def state():
        command = [sys.executable, "-m", "gpumond", "report", logdir, "--json"]
        return json.loads(subprocess.check_output(command, env=environment))["job"]["state"]

    with subprocess.Popen([sys.executable, "-iu"], env=environment, text=True, **pipes) as python:

        def enter(line):
            print(line, file=python.stdin, flush=True)

        try:
            enter("from gpumond.client import timer; import time")
            enter("_ = list(timer.steps(range(30))), timer.flush()")
            wait_until(lambda: runs(logdir) and has_ended(only_run(logdir)))
            enter("print('untimed', timer.flush()); open('go').read()")
            assert python.stdout.readline() == "untimed True\n"
            assert state() == "finished"
            Path("go").write_text("")
            enter("for _ in timer.steps(range(3)): time.sleep(600)\n")
            wait_until(lambda: not has_ended(only_run(logdir)))
        finally:
            python.kill()
    assert calls(only_run(logdir))["step"] == 30

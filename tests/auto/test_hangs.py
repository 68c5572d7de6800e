"""Unedited programs that hang or die, and some that only seem to. scripts/hangs has all faults."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path
from types import MappingProxyType, SimpleNamespace

import psutil
import pytest

from gpumond.client.probes.health.failures import exits_in
from gpumond.logs.reader import find_runs
from gpumond.model.errors import GpumondError
from gpumond.model.health.heartbeats import Exits, Heartbeat, Stacks
from gpumond.report.build import Request, build_report
from tests.client.support import ROOT, logged, run_program, start_program, torchrun
from tests.support.waiting import wait_until

TRAIN = (ROOT / "scripts/hangs/train.py").read_text()


@contextlib.contextmanager
def running(source, **options):
    with start_program(source, hooked=True, **options) as program:
        try:
            yield program
        finally:
            for process in psutil.Process(program.pid).children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            program.kill()


def first_finding():
    with contextlib.suppress(GpumondError):
        return next(iter(build_report(Request([Path("runs")]))[0].findings), None)
    return None


def hang_with(cause, waiting):
    def found():
        finding = first_finding()
        seen = finding and (finding.cause, finding.figures.get("ranks_waiting"))
        return seen == (cause, waiting) and finding

    return wait_until(found, timeout_s=120, describe=first_finding)


def line_of(finding):
    return TRAIN.splitlines()[finding.location.line - 1]


def two_ranks(fault, **variables):
    variables |= {"FAULT": fault, "FAULTY_RANK": "1", "STEP_S": "0", "GPUMOND_HANG_AFTER": "1.5"}
    return {"launcher": torchrun(2), **variables}


@pytest.mark.parametrize(
    ("fault", "cause"), [("deadlock", "stuck_loader"), ("barrier", "collective_mismatch")]
)
def test_the_rank_and_the_line_of_a_hang(fault, cause):
    with running(TRAIN, **two_ranks(fault)):
        finding = hang_with(cause, waiting=1)
    assert finding.rank == 1
    assert line_of(finding).endswith(f"# {fault}")
    assert "in all_reduce " in finding.title


@pytest.mark.gpu
def test_two_ranks_on_a_gpu_that_hang_on_the_host():
    with running(TRAIN, **two_ranks("sleep", DEVICE="cuda:0")):
        finding = hang_with("stuck_loader", waiting=1)
    assert (finding.rank, finding.figures["step"]) == (1, 20)
    assert line_of(finding).endswith("# sleep")
    assert "Its GPU's queue is empty." in finding.evidence


@pytest.mark.parametrize("logs", [2, 1], ids=["with a log", "before it has one"])
def test_torchrun_tells_the_signal_of_a_rank_that_was_killed(logs):
    source = f"""
        import os, pathlib, signal, time, torch

        rank, model = int(os.environ["RANK"]), torch.nn.Linear(2, 2)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        while True:
            if rank < {logs}:
                model(torch.ones(2)).sum().backward()
                optimizer.step()
            files = pathlib.Path("runs").glob("jobs/*/rank*/*")
            if rank == 1 and sum(file.stat().st_size > 2000 for file in files) == {logs}:
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(0.01)
        """
    run_program(source, hooked=True, status=1, launcher=torchrun(2))
    finding = first_finding()
    assert (finding.kind, finding.rank, finding.figures["signal"]) == ("crash", 1, signal.SIGKILL)
    assert build_report(Request([Path("runs")]))[0].job.state == "cut off"


def test_ranks_that_an_older_torchrun_does_not_list_were_ended_by_it():
    class ChildFailedError(Exception):
        failures = MappingProxyType({5: SimpleNamespace(pid=105, exitcode=-9)})

    def launch_agent(agent):
        raise ChildFailedError

    group = SimpleNamespace(workers=[SimpleNamespace(global_rank=n, id=100 + n) for n in (4, 5)])
    with pytest.raises(ChildFailedError) as raised:
        launch_agent(SimpleNamespace(get_worker_group=lambda: group))
    assert exits_in(raised.value) == Exits(((104, -15), (105, -9)), ranks=(4, 5))


def test_steps_that_the_budget_skips_are_progress_and_a_process_after_its_loop_is_idle():
    source = """
        import time, torch
        from gpumond.client import timer

        model = torch.nn.Linear(2, 2)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        slow_steps = 0
        for step in range(100_000):
            model(torch.ones(2)).sum().backward()
            optimizer.step()
            if step == 1:
                timer.configure(hang_after=1)
            if slow_steps or timer.session.hooks.skipper.left > 30:
                time.sleep(0.1)
                if (slow_steps := slow_steps + 1) == 25:
                    break
        print(step, flush=True)
        time.sleep(600)
    """
    with running(source) as program:
        last_step = int(program.stdout.readline())
        (run,) = wait_until(lambda: find_runs(Path("runs")))
        wait_until(lambda: logged(run, Heartbeat)[-1].quiet_s > 1.5)
        last = logged(run, Heartbeat)[-1]
    assert last_step < 99_999
    assert (last.step, last.stand.is_idle) == (last_step + 1, True)
    assert logged(run, Stacks) == []


def test_an_idle_prompt_is_no_hang():
    lines = [
        "from gpumond.client import timer; import time, threading",
        "_ = timer.configure(hang_after=0.2), list(timer.steps(range(9))), timer.step()",
        "_ = threading.Timer(1.5, print, ['rested'], {'flush': True}).start()",
    ]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    with subprocess.Popen([sys.executable, "-iu"], env=environment, text=True, **pipes) as python:
        try:
            print(*lines, sep="\n", file=python.stdin, flush=True)
            assert python.stdout.readline() == "rested\n"
            assert first_finding() is None
        finally:
            python.kill()

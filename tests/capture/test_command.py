"""`gpumond capture` and `gpumond run --capture`, on real processes."""

import json
import os
import sys
import textwrap
import threading
from pathlib import Path

import pytest

from gpumond.logs import capture_files
from gpumond.model.captures import CaptureRequest
from gpumond.model.errors import GpumondError
from gpumond.workflows import capture as workflow
from tests.capture.support import captured_steps, events_of, report_on, train_step
from tests.client.support import start_program, torchrun
from tests.support.daemons import run
from tests.support.waiting import wait_until

UNEDITED = """
    import sys, torch
    model = torch.nn.Linear(64, 64)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    for x in torch.utils.data.DataLoader(torch.ones(64 * 60, 64), batch_size=64):
        y = model(x)
        if sys.argv[1:]:
            y = y.repeat(16, 16).sort().values
        y.sum().backward()
        optimizer.step()
"""
RANKS = """
    import os, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    stop = torch.zeros(1)
    while not stop:
        model(torch.ones(4, 2)).sum().backward()
        optimizer.step()
        dist.all_reduce(stop := torch.tensor([float(os.path.exists("stop"))]))
    dist.destroy_process_group()
"""


def test_unedited_runs_are_captured_and_compared():
    Path("train.py").write_text(textwrap.dedent(UNEDITED))
    for name, arguments in {"a": [], "b": ["sort"]}.items():
        command = ["--capture", "--logdir", name, "--", sys.executable, "train.py", *arguments]
        done = run("run", *command)
        assert "Inside the CPU's time" in done.stderr
    (capture,) = report_on(Path("b")).captures
    assert (capture.first_step, capture.steps) == (11, 3)
    names = {event["name"] for event in events_of(capture.trace)}
    assert {"data", "forward", "backward", "optimizer"} <= names
    changes = json.loads(run("compare", "a", "b", "--json").stdout)["operators"]
    sort = next(each for each in changes if each["name"] == "aten::sort")
    assert (sort["a_ms"], sort["location"]["line"]) == (0, 8)


def test_ranks_that_skip_steps_capture_the_same_ones():
    runs = Path("runs")

    def has_steps():
        return len(list(runs.glob("jobs/*/rank*/events*"))) == 2 and report_on(runs).job.steps

    with start_program(RANKS, launcher=torchrun(2), hooked=True) as job:
        try:
            wait_until(lambda: has_steps() and has_steps().count > 500, timeout_s=200)
            done = run("capture", "--steps", 2)
        finally:
            Path("stop").touch()
            job.communicate(timeout=200)
    assert done.returncode == 0, done.stderr
    assert "Operators, by self time" in done.stdout
    captures = report_on(runs).captures
    assert sorted(capture.rank for capture in captures) == [0, 1]
    assert [(each.first_step, each.steps) for each in captures] == [(captures[0].first_step, 2)] * 2
    assert not list(runs.rglob("*.request"))


@pytest.fixture
def job(limited, no_cuda):
    """Starts loops on threads of this process. Each has its first step in the log on return."""
    stopped, threads = threading.Event(), []

    def start(name="job", *, with_steps=True):
        timer, has_begun = limited(request_poll_s=0.02), threading.Event()
        timer.configure(run=name)

        def loop():
            for step in timer.steps(range(10**9)) if with_steps else range(10**9):
                with timer("work"):
                    train_step()
                if step == 1:
                    timer.flush()
                    has_begun.set()
                if stopped.wait(0.005):
                    break

        threads.append(threading.Thread(target=loop))
        threads[-1].start()
        has_begun.wait()
        return timer

    yield start
    stopped.set()
    for thread in threads:
        thread.join()


def ask(logdir, name=None):
    return workflow.capture_job([logdir], name, 3, lambda line: None)


def test_of_several_jobs_one_has_to_be_named(job, logdir):
    job("first"), job("second")
    with pytest.raises(GpumondError, match=r"2 jobs are running: .* --run"):
        ask(logdir)
    assert ask(logdir, "fir") == "first"
    assert [path.parts[-3] for path in logdir.rglob("capture-*")] == ["first"]


def test_a_job_that_has_ended_or_has_no_steps_is_not_asked(timer, job, logdir):
    timer.step()
    timer.close()
    with pytest.raises(GpumondError, match="No job is running in"):
        ask(logdir)
    with pytest.raises(GpumondError, match="job is not running"):
        ask(logdir, "job")
    job("stepless", with_steps=False)
    with pytest.raises(GpumondError, match="no training step"):
        ask(logdir)


def test_the_reason_for_standing_down_reaches_the_one_who_asked(job, logdir, monkeypatch):
    monkeypatch.setattr("torch.autograd.profiler._is_profiler_enabled", True)
    job()
    with pytest.raises(GpumondError, match="job made no capture: another torch profiler"):
        ask(logdir)


def test_a_job_that_does_not_answer_is_given_up(job, logdir, monkeypatch):
    monkeypatch.setattr(capture_files, "take_requests", lambda directory: [])
    monkeypatch.setattr(workflow, "SILENT_S", 0.5)
    job()
    with pytest.raises(
        GpumondError, match=r"made no capture: it (does not take|has logged nothing)"
    ):
        ask(logdir)
    assert not list(logdir.rglob("*.request"))


def test_only_the_owner_can_ask(job, logdir, tmp_path, monkeypatch):
    job()
    request = capture_files.put_request(tmp_path, CaptureRequest(name="ab"))
    with monkeypatch.context() as patch:
        patch.setattr(capture_files, "os", _AsAnotherUser())
        with pytest.raises(GpumondError, match="another user's"):
            ask(logdir)
        assert list(capture_files.take_requests(tmp_path)) == []
    assert list(capture_files.take_requests(tmp_path)) == [CaptureRequest(name="ab")]
    assert not request.exists()


class _AsAnotherUser:
    def __getattr__(self, name):
        return (lambda: os.geteuid() + 1) if name == "geteuid" else getattr(os, name)


@pytest.mark.parametrize(("heard_at", "first_step"), [(0, 10), (8, 10), (9, 17), (15, 17)])
def test_a_rank_that_hears_too_late_takes_the_next_turn(
    limited, no_cuda, logdir, heard_at, first_step
):
    timer = limited(capture_deadline_s=0.0)
    for step in timer.steps(range(22)):
        if step == heard_at:
            timer.session.capturer.ask(CaptureRequest(1, "ab", first_step=10, turn_steps=7))
        train_step()
    timer.close()
    assert captured_steps(logdir) == [(first_step, 1)]


def test_bad_input_gets_one_line():
    Path("runs").mkdir()
    assert "from 1 to 50" in run("capture", "--steps", 0).stderr
    assert "There are no gpumond logs" in run("capture").stderr

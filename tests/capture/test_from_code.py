"""`timer.capture()`, through the real profiler on the CPU."""

import cProfile
import os
import sys
import time
from collections import Counter
from pathlib import Path

import pytest
import torch

from gpumond.client import Timer
from gpumond.client.cuda import profiler_calls
from gpumond.client.probes.capture import hazards, line_marks, recording
from gpumond.client.probes.capture.profiler import Profiler
from gpumond.client.record.recorder import Recorder
from gpumond.logs.capture_files import store_trace
from gpumond.logs.stored_jobs import delete, stored_jobs
from gpumond.model.errors import SettingError
from tests.capture.support import (
    captured_steps,
    events_of,
    line_of,
    notes_in,
    report_on,
    train_step,
)
from tests.client.support import logged, only_run

pytestmark = pytest.mark.usefixtures("no_cuda")


@pytest.fixture
def timer(limited):
    """It leaves the analysis to the report, which saves each test the start of a Python."""
    return limited(capture_deadline_s=0.0)


def train(timer, steps, *, ask_at=(2,), also=lambda step: None):
    for step in timer.steps(range(steps)):
        if step in ask_at:
            timer.capture()
        with timer("work"):
            train_step()
        also(step)
    timer.close()


def profiling():
    return torch.autograd._profiler_enabled()


def test_the_trace_lies_beside_the_log_and_its_summary_in_it(limited, logdir):
    train(limited(capture_deadline_s=120.0), 12)
    (capture,) = report_on(logdir).captures
    assert (capture.rank, capture.first_step, capture.steps) == (0, 4, 3)
    product = next(each for each in capture.operators if each.name == "aten::addmm")
    assert (product.calls, product.location.line) == (3, line_of(train_step, "the product"))
    assert Path(capture.trace).parent == only_run(logdir)
    names = Counter(
        e["name"] for e in events_of(capture.trace) if e.get("cat") == "user_annotation"
    )
    assert names["work"] == names["data"] == names["step"] == 3
    os.unlink(capture.trace)
    assert report_on(logdir).captures == [capture]


def test_nothing_is_captured_unasked_and_nothing_is_left_behind(timer, logdir):
    before = Recorder.begin, Recorder.end, sys.gettrace(), sys.getprofile(), dict(os.environ)
    seen = []
    train(timer, 30, ask_at=[20], also=lambda step: profiling() and seen.append(step))
    assert seen == [22, 23, 24]
    assert (Recorder.begin, Recorder.end, sys.gettrace(), sys.getprofile(), os.environ) == before


def test_the_steps_that_it_slows_are_counted_but_not_timed(limited, logdir):
    now = [0.0]
    timer = limited(clock=lambda: now[0], unix_time=lambda: 1.8e9 + now[0], capture_deadline_s=0)

    def spend(step):
        timer.count(samples=5)
        now[0] += 4.0 if 41 <= step <= 46 else 0.1

    train(timer, 100, ask_at=[40], also=spend)
    summary, report = timer.summary(), report_on(logdir)
    assert (summary["step"].count, summary["work"].count) == (100, 100)
    assert summary["step"].host_ms.max == pytest.approx(100)
    assert (summary.counts["samples"], summary.per_second["samples"]) == (500, pytest.approx(50))
    assert max(each.host_ms for each in timer.history()) == pytest.approx(100)
    assert (report.job.steps.mean_ms, report.job.steps.max_ms) == pytest.approx((100, 100))
    samples = report.job.throughput["samples"]
    assert (samples.total, samples.per_second) == (500, pytest.approx(50))
    assert not {f.kind for f in report.findings} & {"stall", "slowdown", "hang"}
    assert {f.cause for f in report.findings if f.kind == "outside_steps"} <= {"start_up"}
    assert (report.job.ranks[0].steps, report.job.wall.captured_s) == (100, pytest.approx(24))
    assert sum(point.captured_s or 0 for point in logged(only_run(logdir))) == pytest.approx(24)


def test_a_program_with_long_steps_is_given_the_time_for_them(limited, logdir, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(recording, "_LONG_STEP_S", 0.0)
    timer = limited(clock=lambda: now[0], unix_time=lambda: 1.8e9 + now[0], capture_deadline_s=0)
    train(timer, 12, also=lambda _: now.__setitem__(0, now[0] + 60))
    (capture,) = report_on(logdir).captures
    assert (capture.first_step, capture.steps) == (4, 3)


def test_its_steps_stay_out_of_the_stack_samples(timer, logdir):
    def sleep_while_profiled(step):
        if profiling():
            time.sleep(0.2)

    train(timer, 12, also=sleep_while_profiled)
    stacks = [s for point in logged(only_run(logdir)) if point.probed for s in point.probed.stacks]
    assert captured_steps(logdir) == [(4, 3)]
    assert "sleep" not in [stack.call for stack in stacks]


def test_its_pause_counts_as_progress(timer, monkeypatch):
    progress, seen = timer.session.watchdog.progress, []
    export = Profiler.export

    def slow_export(self, path):
        seen.extend(progress.has_new_marks() for _ in range(3))
        export(self, path)

    monkeypatch.setattr(Profiler, "export", slow_export)
    train(timer, 8)
    assert seen == [True] * 3


def test_under_a_budget_all_its_steps_have_their_regions(timer, logdir):
    timer.configure(budget=0.0001)
    budgets = {}
    train(
        timer, 300, ask_at=[200], also=lambda n: budgets.update({n: timer.session.stepper.budget})
    )
    (capture,) = report_on(logdir).captures
    assert (capture.first_step, capture.steps) == (202, 3)
    assert [step for step, budget in budgets.items() if budget is None] == list(range(201, 207))


def test_asking_in_every_step_gives_one_after_another(timer, logdir):
    train(timer, 20, ask_at=range(12))
    assert captured_steps(logdir) == [(2, 3), (9, 3), (16, 3)]


def test_a_loop_that_ends_keeps_the_whole_steps(timer, logdir):
    for step in range(7):
        timer.step()
        if step == 2:
            timer.capture(steps=10)
        train_step()
    torch.ones(4).cumsum(0)
    timer.close()
    (capture,) = report_on(logdir).captures
    calls = {each.name: each.calls for each in capture.operators}
    assert (capture.steps, calls["aten::addmm"], profiling()) == (2, 2, False)
    assert "aten::cumsum" not in calls


def test_a_loop_that_ends_before_a_whole_step_says_so(timer, logdir, capsys):
    train(timer, 4)
    reason = "the program ended before a whole step was recorded"
    assert f"No capture was made: {reason}." in capsys.readouterr().err
    assert f"A capture: {reason}." in report_on(logdir).not_measured
    assert not profiling()


def evaluate(timer):
    with timer.phase("eval"):
        assert not profiling()


def fork(timer):
    if (pid := os.fork()) == 0:
        os._exit(profiling() or sys.getprofile() is not None or sys.gettrace() is not None)
    assert os.waitpid(pid, 0)[1] == 0


def compile_something(timer):
    torch.compile(lambda x: x.sin(), backend="eager")(torch.ones(2))
    assert not profiling()


@pytest.mark.parametrize("interruption", [evaluate, fork, compile_something])
def test_it_gives_way_and_tries_again(timer, logdir, interruption):
    import torch._dynamo  # noqa: F401 - as any optimizer does

    train(timer, 15, also=lambda step: step == 4 and interruption(timer))
    assert captured_steps(logdir) == [(8, 3)]


def test_a_phase_in_every_step_is_taken_in(timer, logdir):
    def log(step):
        with timer.phase("log"):
            pass

    train(timer, 20, also=log)
    assert [steps for _, steps in captured_steps(logdir)] == [3]


def test_a_step_that_does_not_end_is_not_profiled_for_ever(timer, logdir, monkeypatch):
    def stay(step):
        if step == 5:
            recording.Recording.current._deadline = 0.0
            assert not profiling()

    train(timer, 12, also=stay)
    assert captured_steps(logdir) == [(4, 1)]
    assert notes_in(logdir)[0].which_steps.startswith("step 4 (no more, since a step took far")


def test_a_hot_loop_does_not_flood_the_trace(timer, logdir):
    def count(step):
        for _ in range(20_000):
            step += 1

    train(timer, 8, also=count)
    events = events_of(report_on(logdir).captures[0].trace)
    assert sum(event["name"].startswith("line ") for event in events) < 7_000


@pytest.mark.parametrize(("asked", "recorded"), [(3, 2), (2, 2), (4, 4)])
def test_a_large_model_gets_fewer_steps_unless_many_are_asked_for(
    timer, logdir, monkeypatch, capsys, asked, recorded
):
    monkeypatch.setattr(recording, "_MOST_NODES", 25)
    for step in timer.steps(range(9)):
        if step == 0:
            timer.capture(asked)
        sum(torch.ones(1, requires_grad=True) for _ in range(10)).backward()
    timer.close()
    assert captured_steps(logdir) == [(2, recorded)]
    assert ("the pause would have been too long" in capsys.readouterr().err) is (recorded < asked)


@pytest.mark.parametrize(("calls", "module"), [(0, "Linear"), (5_000, None)])
def test_a_step_with_much_python_keeps_its_lines_but_no_stacks(timer, logdir, calls, module):
    train(timer, 8, also=lambda step: sorted(range(calls), key=lambda n: -n))
    (capture,) = report_on(logdir).captures
    product = next(each for each in capture.operators if each.name == "aten::addmm")
    assert (product.location.line, product.module) == (line_of(train_step, "the product"), module)


@pytest.mark.parametrize("warmup", [0, 100])
def test_it_stands_down_for_the_users_profiler(timer, logdir, warmup):
    schedule = torch.profiler.schedule(wait=0, warmup=warmup, active=1) if warmup else None
    with torch.profiler.profile(schedule=schedule) as own:
        train(timer, 8)
    assert [note.problem for note in notes_in(logdir)] == [
        "another torch profiler is active, and there can be only one"
    ]
    assert warmup or sum(event.name == "aten::addmm" for event in own.events()) == 8


@pytest.mark.parametrize("at", [3, 5, 7])
def test_the_users_profiler_works_during_and_after_it(timer, logdir, at):
    def profile(step):
        if step == at:
            with torch.profiler.profile() as own:
                train_step()
            assert sum(event.name == "aten::addmm" for event in own.events()) == 1

    train(timer, 14, also=profile)
    assert captured_steps(logdir) == {3: [(7, 3)], 5: [(4, 1)], 7: [(4, 3)]}[at]


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="cProfile no longer needs setprofile")
def test_it_stands_down_for_cprofile(timer, logdir):
    with cProfile.Profile():
        train(timer, 8)
    assert "a Python profiler is active" in notes_in(logdir)[0].problem


def test_it_stands_down_for_nsight_and_for_graphs_on_an_old_cuda(monkeypatch):
    class Graph:
        pass

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.version, "cuda", "12.4")
    assert hazards.reason_to_stand_down(on_gpu=True) is None
    _graph = Graph()
    assert "CUDA graphs, which the profiler of CUDA 12.4" in hazards.reason_to_stand_down(
        on_gpu=True
    )
    monkeypatch.setattr(torch.version, "cuda", "12.10")
    assert hazards.reason_to_stand_down(on_gpu=True) is None
    monkeypatch.setenv("NSYS_PROFILING_SESSION_ID", "1")
    assert "Nsight" in hazards.reason_to_stand_down(on_gpu=True)


def fail(*args, **kwargs):
    raise RuntimeError("broken")


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (profiler_calls, "new_profile"),
        (profiler_calls, "prepare"),
        (profiler_calls, "starts_of_compiling"),
        (line_marks.LineMarks, "start"),
        (torch.autograd.profiler.profile, "export_chrome_trace"),
    ],
)
def test_no_fault_reaches_the_loop(timer, logdir, monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, fail)
    train(timer, 30)
    assert "broken" in notes_in(logdir)[0].problem
    assert (timer.summary()["step"].count, profiling(), sys.gettrace()) == (30, False, None)


def test_a_fault_in_marking_lines_spoils_only_the_lines(timer, logdir, monkeypatch, capsys):
    monkeypatch.setattr(line_marks.LineMarks, "_follow", fail)
    train(timer, 8)
    assert captured_steps(logdir) == [(4, 3)]
    assert "Cannot mark the lines of a capture" in capsys.readouterr().err


@pytest.mark.parametrize("steps", [0, -1, 2.5, "3", True, 51])
def test_a_bad_count_of_steps_is_refused(timer, steps):
    with pytest.raises(SettingError, match="from 1 to 50"):
        timer.capture(steps)


def test_it_needs_a_log_unless_the_timer_is_off():
    Timer(enabled=False).capture()
    with Timer(logdir=None) as timer, pytest.raises(SettingError, match="logdir"):
        timer.capture()


def test_prune_knows_the_traces(timer, logdir):
    train(timer, 8)
    (job,) = stored_jobs(logdir, Path("jobs/job"))
    delete(logdir, job)
    assert list((logdir / "jobs").iterdir()) == []


def test_in_a_shared_log_only_its_owner_reads_a_trace(tmp_path):
    (trace := tmp_path / "trace.json").write_text("{}")
    assert store_trace(trace, tmp_path, 5, is_shared=True).stat().st_mode & 0o077 == 0

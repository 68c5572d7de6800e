import dataclasses
import errno
import gc
import itertools
import random
import shutil
import sys
import threading

import pytest

from gpumond.client import Timer
from gpumond.client.aggregate.points import LATE_SPACING_S, PointMaker
from gpumond.client.aggregate.writer import JobWriter
from gpumond.client.cuda.streams import Streams
from gpumond.client.record.marks import FinishedRegion, GpuTimes, MemoryLevels, MemoryUse, Start
from gpumond.client.record.tree import Tree
from gpumond.client.settings import Settings
from gpumond.client.system import SYSTEM
from gpumond.client.warnings import Warnings
from gpumond.logs import writer
from gpumond.logs.reader import read_run
from gpumond.model.points import Allocator, Ending, Launch
from tests.client.support import calls, header_of, logged, only_run, repeat, runs, totals
from tests.report.simulation import running
from tests.support.logs import points
from tests.support.waiting import wait_until

REGIONS = ("data", "forward", "loss", "backward", "optimizer")


def test_tensorboard_reads_every_tag(cuda, timer, logdir):
    timer.configure(memory="always")
    for _ in timer.steps(range(4)):
        with timer("forward"):
            cuda.allocate(2)
            gc.collect(0)
    timer.close()
    run = only_run(logdir)
    last = {tag: pairs[-1] for tag, pairs in points(run).items()}
    groups = {"gpu_ms", "host_ms", "calls", "lag_ms", "memory_rss_delta_mib"}
    groups |= {"memory_cuda_delta_mib", "memory_cuda_peak_mib"}
    levels = {"cuda/allocated_mib", "cuda/reserved_mib", "cuda/retries"}
    levels |= {"process/rss_mib", "process/gc_ms"}
    regions = {f"{g}/{p}" for g in groups for p in ("step", "data", "forward")}
    assert set(last) == levels | regions | {"0_overview/step_ms"}
    assert last["memory_cuda_delta_mib/forward"] == (3, 2)
    assert run == logdir / "jobs/job/rank0-gpu_0"
    assert (header_of(run).job, header_of(run).rank) == ("job", 0)
    assert sum(point.pauses.count for point in logged(run)) >= 4
    assert logged(run, Launch)[0].process_began < logged(run)[0].steps.began
    assert logged(run, Ending) == [Ending()]


def test_memory_is_drawn_as_it_is_between_steps_in_the_shortest_points_too(logdir):
    """The warm-up and each pause leave a point that is shorter than the time between readings."""
    with running(logdir) as rank:
        rank.cuda.allocate(400)
        for number in rank.timer.steps(range(200)):
            rank.cuda.allocate(10_000)
            rank.rss_mib += 100
            rank.work(50 if number % 20 != 19 else 650, 40)
            rank.cuda.allocate(-10_000)
            rank.rss_mib -= 100
    drawn = points(only_run(logdir))
    assert {mib for _, mib in drawn["cuda/allocated_mib"]} == {400}
    assert {mib for _, mib in drawn["process/rss_mib"]} == {2000}
    assert len(drawn["cuda/allocated_mib"]) == len(drawn["gpu_ms/step"]) > 10


def test_the_first_points_after_a_reset_were_read_between_steps_too(logdir):
    with running(logdir) as rank:
        for _ in range(2):
            for _ in rank.timer.steps(range(10)):
                rank.work(5, 5)
            rank.item()
            rank.timer.reset()
    after = logged(runs(logdir)["rank0-gpu_0.2"])
    assert {point.at_step_end for point in after if point.steps} == {True}


def test_the_last_point_has_a_peak_that_came_after_the_last_reading(logdir):
    with running(logdir) as rank:
        rank.cuda.allocate(400)
        for number in rank.timer.steps(range(5)):
            rank.cuda.allocate(1000 * number)
            rank.work(5, 5)
            rank.cuda.allocate(-1000 * number)
        rank.cuda.allocate(-400)
    last = logged(only_run(logdir))[-1].allocator
    assert (last.allocated_mib, last.peak_mib) == (400, 4400)


def test_without_steps_points_are_counted_and_come_unasked(no_cuda, timer, logdir):
    repeat(timer, "x", 3)
    wait_until(lambda: runs(logdir))
    repeat(timer, "x")
    timer.close()
    steps, amounts = zip(*points(only_run(logdir))["calls/x"], strict=True)
    assert (steps, sum(amounts)) == (tuple(range(len(steps))), 4)


def test_a_region_drawn_before_the_steps_is_not_hidden_by_them(no_cuda, timer, logdir):
    for label in ("setup", "setup", "forward"):
        repeat(timer, label)
        timer.flush()
    for _ in timer.steps(range(2)):
        repeat(timer, "forward")
    timer.close()
    drawn = {name: points(run)["host_ms/forward"][-1][0] for name, run in runs(logdir).items()}
    assert drawn == {"rank0-cpu": 2, "rank0-cpu.2": 1}


def test_a_step_that_is_cut_by_a_point_still_has_its_whole_total(no_cuda, timer, logdir):
    for _ in timer.steps(range(6), accumulate=3):
        repeat(timer, "forward")
        timer.flush()
    timer.close()
    assert points(only_run(logdir))["calls/forward"] == [(0, 3), (1, 3)]
    assert calls(only_run(logdir))["forward"] == 6


def test_a_rerun_has_a_directory_of_its_own(no_cuda, logdir):
    for _ in range(3):
        with Timer(logdir=logdir, run="my run/../x", rank=2) as timer:
            repeat(timer, "x")
    assert list(runs(logdir)) == ["rank2-cpu", "rank2-cpu.2", "rank2-cpu.3"]
    assert [path.name for path in (logdir / "jobs").iterdir()] == ["my_run_.._x"]


def test_the_log_directory_is_fixed_at_first_use(no_cuda, tmp_path, monkeypatch):
    monkeypatch.setenv("GPUMOND_LOGDIR", "here")
    monkeypatch.setenv("GPUMOND_RUN", "named")
    with Timer() as timer:
        repeat(timer, "x")
        monkeypatch.chdir(tmp_path.parent)
        timer.configure(memory="off")
        repeat(timer, "x")
        timer.configure(logdir=None)
        repeat(timer, "x")
    assert calls(tmp_path / "here/jobs/named/rank0-cpu") == {"x": 2}
    assert timer.summary()["x"].count == 3


class Simulation:
    """Feeds the maker of points with noisy steps, far faster than they would come."""

    def __init__(self, logdir, **limits):
        system, warnings = dataclasses.replace(SYSTEM, **limits), Warnings()
        streams = Streams()
        self.stream, self.tree, self.now = streams.find(system.find_cuda()), Tree(warnings), 0.0
        self.points = PointMaker(system, streams, warnings)
        self.points.writer = JobWriter(system, logdir, Settings(run="job"))
        self.spool = self.points.writer.spool
        self.points.steps_begin(0)
        self.numbers, self.random = itertools.count(), random.Random(0)

    def run(self, steps, step_s):
        node = self.tree.child(self.tree.root, "step", "step")
        for number in itertools.islice(self.numbers, steps):
            step = self.region(node, number, step_s)
            inner = [self.region(self.tree.child(node, r), number, step_s / 6) for r in REGIONS]
            self.now += step_s
            allocator = Allocator(self.noisy(9000), self.noisy(20_000), 19_000.5, 0, 0)
            levels = MemoryLevels({self.stream.device: allocator}, self.noisy(5000), 800, number)
            self.points.levels = levels
            for start, ended, host_ms, _, memory in (*inner, step):
                figures = start.began, ended, host_ms, start.inner_ms, memory, start.gpu
                self.points.window.batches[start.node, self.stream, 1, None] += figures
            self.points.window.add_counts("", 0.0, {"samples": 256})
            self.points.training_step_ended(step)
            if self.spool.held > 100:
                assert self.spool.flush(60)

    def region(self, node, number, seconds):
        host_ms, gpu_ms, lag_ms = (self.noisy(seconds * 1e3) for _ in range(3))
        start = Start()
        start.node, start.step, start.began = node, number, self.now
        start.inner_ms = self.noisy(seconds * 800) if node.is_step else 0.0
        start.gpu = GpuTimes(gpu_ms, start.inner_ms * 1.01, lag_ms=lag_ms)
        memory = MemoryUse(self.noisy(500), self.noisy(900), self.noisy(0.1), 1)
        return FinishedRegion(start, self.now + seconds, host_ms, None, memory)

    def noisy(self, value):
        return value * self.random.lognormvariate(0, 0.2)

    def close(self):
        self.points.end_directory(Ending())
        self.spool.close(60)


@pytest.mark.parametrize(("step_s", "window"), [(0.003, 512), (0.3, 4), (1.5, 1)])
def test_fast_steps_merge_in_aligned_powers_of_two(cuda, logdir, step_s, window):
    simulation = Simulation(logdir)
    simulation.run(1, 30.0)
    simulation.run(4 * window - 1, step_s)
    simulation.close()
    spans = [(point.steps.first, point.steps.last) for point in logged(only_run(logdir))]
    ends = sorted({0, min(7, 4 * window - 1), *range(window - 1, 4 * window, window)})
    assert spans == list(zip([0, *(last + 1 for last in ends)], ends, strict=False))
    assert [step for step, _ in points(only_run(logdir))["gpu_ms/forward"]] == ends


@pytest.mark.parametrize("window", [1, 8, 128])
def test_five_regions_take_under_50_mb_a_day(cuda, logdir, window):
    """At the worst step times, whose windows are just long enough, and with all figures noisy."""
    step_s = LATE_SPACING_S / window * 1.001
    simulation, sizes = Simulation(logdir, full_detail_points=8), []
    for windows in (24, 32):
        simulation.run(windows * window, step_s)
        assert simulation.spool.flush(60)
        sizes.append(sum(path.stat().st_size for path in only_run(logdir).iterdir()))
    simulation.close()
    day_mb = (sizes[1] - sizes[0]) / (32 * window * step_s) * 86_400 / 1e6
    print(f"{day_mb:.1f} MB a day")
    assert day_mb + 300 * 4000 / 1e6 < 50  # the first 300 points are larger, and come sooner
    forward = totals(only_run(logdir))["forward"]
    assert sum(forward.gpu_ms.buckets.values()) == forward.calls == 56 * window


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_failing_disk_warns_once_counts_its_losses_and_recovers(
    no_cuda, limited, logdir, monkeypatch, capsys, code
):
    def refuse(stream, data):
        raise OSError(code, "Refused")

    timer = limited(held_points=2)
    with monkeypatch.context() as failing:
        failing.setattr(writer, "_write_all", refuse)
        for _ in range(5):
            repeat(timer, "x")
            assert not timer.flush()
    assert not timer.flush()  # three will never be on disk
    err = capsys.readouterr().err
    assert (err.count("Cannot write"), err.count("again; 3 entries dropped")) == (1, 1)
    assert calls(only_run(logdir)) == {"x": 2}
    assert [r for e in read_run(only_run(logdir)) for r in e.records("dropped")] == [{"entries": 3}]


def test_a_log_directory_that_cannot_be_made_yet(no_cuda, timer, logdir):
    logdir.write_text("in the way")
    repeat(timer, "x")
    assert not timer.flush()
    logdir.unlink()
    assert timer.flush()
    assert calls(only_run(logdir)) == {"x": 1}


def test_a_flush_after_closing_tells_whether_all_was_written(no_cuda, timer, logdir):
    logdir.write_text("in the way")
    repeat(timer, "x")
    timer.close()
    assert not timer.flush()
    logdir.unlink()
    repeat(timer, "x")
    timer.close()
    assert timer.flush()


def test_a_deleted_log_directory_comes_back_readable(no_cuda, timer, logdir, capsys):
    repeat(timer, "x")
    assert timer.flush()
    shutil.rmtree(logdir)
    assert not timer.flush()
    repeat(timer, "y")
    assert not timer.flush()
    assert calls(only_run(logdir)) == {"y": 1}
    assert logged(only_run(logdir), Launch)
    assert capsys.readouterr().err.count("is gone") == 1


def test_a_hung_disk_stalls_nothing(no_cuda, limited, logdir, monkeypatch):
    released = threading.Event()
    timer = limited(disk_deadline_s=0.05)
    monkeypatch.setattr("gpumond.logs.jobs.gpu_numbers", lambda logdir: released.wait() and {})
    for count in (100, 200):
        repeat(timer, "x", 100)
        assert not timer.flush()
        assert timer.summary()["x"].count == count
    released.set()
    wait_until(timer.flush)
    assert calls(only_run(logdir)) == {"x": 200}


@pytest.mark.skipif(sys.platform == "win32", reason="Windows keeps a working directory")
def test_a_deleted_working_directory_does_not_reach_the_program(no_cuda, tmp_path, capsys):
    tmp_path.rmdir()
    with Timer() as timer:
        repeat(timer, "x", 2)
        assert not timer.flush()
    assert timer.summary()["x"].count == 2
    assert capsys.readouterr().err.count("Cannot find the log directory") == 1

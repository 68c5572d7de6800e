"""Which jobs run, and in what state, from the ends of their logs."""

import os
import subprocess
import time
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from gpumond.logs.live import scanner
from gpumond.logs.live.scanner import JobScanner
from gpumond.model.health.heartbeats import Heartbeat, Pace, Stand
from gpumond.model.points import Ending, Point, Steps
from tests.support.daemons import suspend
from tests.support.jobs import MOVING, NO_SUCH_PID, STUCK, WAITING, Rank, log_job

HOUR = 3600
OLD_NAME = "events.out.tfevents.1000000000.a.gpumond"


def jobs(logdir="runs"):
    listing = JobScanner(Path(logdir), search_s=60).scan()
    assert not listing.faults
    return listing.jobs


def point(first, last):
    now = time.time()
    return Point(now - 2, now, {}, Steps(first, last, last - first + 1, now - 2, now, first, 1.0))


def test_a_running_job_has_its_step_pace_and_summed_throughput():
    log_job("runs", [MOVING, replace(MOVING, step=1203, region="backward")])
    (job,) = jobs()
    assert (job.name, job.state, job.rank, job.step) == ("gpt", "running", None, 1204)
    assert (job.step_ms, job.data_ms, job.per_second) == (250, 10, {"samples": 256})
    assert [(r.rank, r.step, r.region) for r in job.ranks] == [
        (0, 1204, "forward"),
        (1, 1203, "backward"),
    ]


def test_a_hang_names_its_rank_and_line():
    log_job("runs", [WAITING, WAITING, STUCK, WAITING])
    (job,) = jobs()
    assert (job.state, job.rank, job.cause) == ("hung", 2, "stuck_loader")
    assert job.quiet_s >= 400
    assert job.note == (
        "Rank 2 has been in load_shard (data.py:88) for 6 min; "
        "the other 3 wait for it in all_reduce 7."
    )


def test_ranks_that_wait_for_one_that_logs_elsewhere_do_not_hang():
    log_job("runs", [WAITING, WAITING], world_size=4)
    assert [(job.state, job.cause, job.rank) for job in jobs()] == [("waiting", "missing_rank", 2)]


@pytest.mark.parametrize(
    ("heartbeats", "note"),
    [
        (
            [MOVING, replace(MOVING, pace=Pace(250, 190)), MOVING],
            "Rank 1 waits 190 ms a step for data, and the others 10.0 ms.",
        ),
        (
            [MOVING, replace(MOVING, step=600, pace=Pace(500, 10)), MOVING],
            "Rank 1 is 604 steps behind: it takes 500 ms, the others 250 ms.",
        ),
        ([WAITING, replace(MOVING, region="eval")], "The others wait for rank 1, in 'eval'."),
    ],
)
def test_the_rank_that_lags_is_named(heartbeats, note):
    log_job("runs", heartbeats)
    assert [(job.state, job.rank, job.note) for job in jobs()] == [("running", 1, note)]


def test_a_rank_that_fell_silent_lags_and_then_hangs():
    first, _ = log_job("runs", [MOVING, MOVING], ago_s=400, began=1e9)
    first.log(replace(WAITING, quiet_s=30))
    assert [(job.state, job.rank) for job in jobs()] == [("running", 1)]
    first.log(WAITING)
    assert [(job.state, job.rank, job.cause) for job in jobs()] == [("hung", 1, "silent_rank")]


def test_points_give_the_step_without_a_heartbeat_and_after_one():
    rank = Rank("runs").log(point(0, 9))
    assert [(job.step, round(job.step_ms)) for job in jobs()] == [(10, 200)]
    rank.log(STUCK).log(point(1200, 1203))
    assert [(job.state, job.step) for job in jobs()] == [("hung", 1204)]
    rank.log(point(1204, 1205))
    assert [(job.state, job.step) for job in jobs()] == [("running", 1206)]


def test_jobs_that_ended_or_were_killed_are_not_listed():
    Rank("runs", "ended").log(MOVING).log(Ending())
    Rank("runs", "killed", pid=NO_SUCH_PID).log(STUCK, ago_s=30)
    Rank("runs", "elsewhere", host="other").log(STUCK, ago_s=100)
    Rank("runs", "pid-reused", began=1e9).log(STUCK, ago_s=HOUR)
    Rank("runs", "worker", run="rank0-worker1-cpu").log(MOVING)
    Rank("runs", "went-on").log(Ending()).log(MOVING)
    assert [job.name for job in jobs()] == ["went-on"]


def test_a_process_that_has_long_been_silent_hangs_unless_it_is_suspended():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        process = psutil.Process(child.pid)
        try:
            Rank("runs", pid=child.pid, began=process.create_time()).log(MOVING)
            later = time.time() + HOUR
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(time, "time", lambda: later)
                assert [(job.state, job.cause) for job in jobs()] == [("hung", "silent_rank")]
                suspend(process)
                assert [job.state for job in jobs()] == ["suspended"]
        finally:
            child.kill()


def test_a_process_that_has_left_its_loop_is_idle():
    Rank("runs").log(Heartbeat(9, None, 900, 120, stand=Stand(is_idle=True)))
    assert [job.state for job in jobs()] == ["idle"]


def test_a_process_with_several_runs_is_one_rank():
    Rank("runs", run="rank0-gpu_0").log(MOVING).log(Ending())
    Rank("runs", run="rank0-gpu_0.2", part=2).log(STUCK)
    Rank("runs", run="rank0-gpu_1", part=2).log(point(0, 3))
    assert [(job.state, len(job.ranks)) for job in jobs()] == [("hung", 1)]


def test_a_restart_leaves_the_ranks_of_the_attempt_before_it_behind():
    for rank in range(2):
        old = Rank("runs", rank=rank, world_size=2, pid=NO_SUCH_PID + rank, began=1e9)
        old.log(STUCK, ago_s=time.time() - 1.1e9)
    Rank("runs", run="rank0-cpu.2", world_size=2).log(MOVING)
    assert [(job.state, len(job.ranks)) for job in jobs()] == [("running", 1)]


def test_namesakes_are_told_apart_also_below_the_directory_of_a_command():
    Rank("runs", host="a", began=1.0).log(MOVING)
    Rank("runs", host="a", began=2.0, launch="next", run="rank0-cpu.2").log(STUCK)
    Rank("runs/jobs/command").log(MOVING)
    states = [(job.name, job.state) for job in jobs()]
    assert states == [("gpt", "running"), ("gpt#2", "hung"), ("gpt#3", "running")]


def test_finished_jobs_are_read_once_and_again_when_their_name_is_reused(tmp_path, monkeypatch):
    rank = Rank(tmp_path, pid=NO_SUCH_PID).log(Ending(), ago_s=HOUR)
    os.utime(rank.directory.parent, (1e9, 1e9))
    search = JobScanner(tmp_path, search_s=60)
    assert not search.scan().jobs
    with monkeypatch.context() as patch:
        patch.setattr(scanner, "NewestFiles", None)
        assert not search.scan().faults
    Rank(tmp_path, run="rank0-cpu.2").log(MOVING)
    assert [job.name for job in search.scan().jobs] == ["gpt"]


def test_a_search_that_runs_out_of_time_says_so_and_goes_on_at_the_next_scan(tmp_path):
    for number in range(5):
        Rank(tmp_path, f"job{number}").log(MOVING)
    search = JobScanner(tmp_path, search_s=0)
    listings = [search.scan() for _ in range(6)]
    assert [len(listing.jobs) for listing in listings] == [1, 2, 3, 4, 5, 5]
    assert "jobs may be missing" in listings[0].faults[0]
    assert not listings[-1].faults


@pytest.mark.parametrize("rotated", [0, 1])
def test_a_rank_that_has_begun_a_new_file_is_read_there(rotated):
    ranks = [Rank("runs", rank=rank, world_size=2, host="a", pid=rank + 1) for rank in range(2)]
    for rank in ranks:
        rank.log(replace(MOVING, step=1)).file.rename(rank.directory / OLD_NAME)
        os.utime(rank.directory, (1e9, 1e9))
    (later := Rank("later", rank=rotated, world_size=2, host="a", pid=rotated + 1)).log(MOVING)
    later.file.rename(ranks[rotated].directory / later.file.name)
    assert jobs()[0].ranks[rotated].step == 1204

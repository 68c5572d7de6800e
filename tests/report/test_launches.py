"""Which processes make one job."""

from pathlib import Path

import pytest

from gpumond.logs.entries import Entry, Header, Run
from gpumond.logs.records import job_records
from gpumond.logs.writer import RunWriter
from gpumond.model.points import Ending, Launch
from gpumond.report.read.index import LogIndex
from gpumond.report.read.jobs import find_jobs
from tests.report.simulation import EPOCH


def log(logdir, pid, rank, launch, *, name=None, host="east", size=2, after_s=0.0, **fields):
    """A process that lives for a minute. Those with lower PIDs begin a little earlier."""
    began = EPOCH + after_s + pid / 10
    header = Header("job", host, job=name or launch, rank=rank, world_size=size, pid=pid)
    record = job_records.encode(Launch(launch, 1, began, "train", **fields), began)
    ending = job_records.encode(Ending(), began + 60)
    writer = RunWriter(logdir)
    writer.write(Run(Path(f"jobs/{pid}"), header), Entry(0, began + 60, {}, [ending], [record]))
    writer.close()


def pids(logdir):
    jobs = find_jobs(LogIndex([logdir]))
    return [sorted(process.pid for process in job.processes) for job in jobs]


@pytest.mark.parametrize("order", [(0, 0, 1, 1), (0, 1, 1, 0), (1, 0, 0, 1)])
@pytest.mark.parametrize(
    ("a", "b"),
    [
        ({"launch": "a"}, {"launch": "b"}),
        ({"launch": "a", "rendezvous": "n:1"}, {"launch": "a", "rendezvous": "n:2"}),
        ({"launch": "a", "rendezvous": "m:1"}, {"launch": "a", "rendezvous": "n:1"}),
        ({"launch": "a", "host": "pod1"}, {"launch": "a", "host": "pod2"}),
    ],
    ids=["two launchers", "one shell", "one rendezvous id", "PID 1 of two containers"],
)
def test_two_launches_at_once_under_one_name_are_two_jobs(logdir, order, a, b):
    for pid, rank in enumerate(order):
        log(logdir, pid, rank, name="sweep", **(a, b)[pid % 2])
    assert pids(logdir) == [[0, 2], [1, 3]]


@pytest.mark.parametrize("name", [None, "sweep"])
@pytest.mark.parametrize("others", ["n2:29500", "n1:29501", "mpi0badc0de"])
def test_ranks_of_two_launches_stay_apart_though_each_lacks_the_others(logdir, name, others):
    log(logdir, 1, 0, "a", name=name, rendezvous="n1:29500")
    log(logdir, 2, 1, "b", name=name, rendezvous=others)
    assert pids(logdir) == [[1], [2]]


@pytest.mark.parametrize("first_calls_itself", ["10.0.0.1", "localhost", "127.0.0.1", "east"])
def test_ranks_that_meet_are_one_job_though_their_hosts_name_it_otherwise(
    logdir, first_calls_itself
):
    log(logdir, 1, 0, "20261224-train", rendezvous=f"{first_calls_itself}:29500")
    log(logdir, 2, 1, "20261225-train", rendezvous="10.0.0.1:29500", host="west")
    assert pids(logdir) == [[1, 2]]


def test_a_rank_that_logged_before_it_started_the_others_is_in_their_job(logdir):
    log(logdir, 1, 0, "a", size=None)
    log(logdir, 2, 1, "a", rendezvous="127.0.0.1:40000")
    assert pids(logdir) == [[1, 2]]


def test_ranks_started_by_hand_are_joined_only_by_a_given_name(logdir):
    for pid, name in enumerate(["mine", "mine", None, None]):
        log(logdir, pid, pid % 2, f"own{pid}", name=name, size=None)
    assert pids(logdir) == [[0, 1], [2], [3]]


def test_a_later_launch_does_not_fill_the_gaps_of_an_earlier_one(logdir):
    log(logdir, 1, 1, "a", rendezvous="n:1")
    log(logdir, 2, 0, "a", rendezvous="n:1", after_s=3600)
    assert pids(logdir) == [[1], [2]]


def test_a_loader_worker_goes_to_its_own_launch(logdir):
    for pid, launch in enumerate("abab"):
        log(logdir, pid, 0, launch, name="sweep", worker=0 if pid > 1 else None)
    assert pids(logdir) == [[0, 2], [1, 3]]

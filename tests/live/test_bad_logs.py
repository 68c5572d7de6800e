"""Job logs are other users' input."""

import json
import os
import tracemalloc

import pytest

from gpumond.logs.live import scanner
from gpumond.logs.live.scanner import JobScanner
from gpumond.model.health.heartbeats import Heartbeat
from gpumond.model.health.job_status import JobListing, JobStatus, RankStatus
from gpumond.sources.jobs.helper import MOST_JOBS, for_daemon
from tests.support import bad_logs
from tests.support.jobs import MOVING, STUCK, Rank
from tests.support.users import as_root


@pytest.mark.parametrize("spoil", bad_logs.SPOILERS)
def test_a_bad_log_costs_little_memory_and_hides_no_other_job(tmp_path, spoil):
    Rank(tmp_path, "good").log(STUCK)
    spoil(Rank(tmp_path, "bad").log(Heartbeat(1)))
    tracemalloc.start()
    try:
        listing = JobScanner(tmp_path, search_s=60).scan()
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    states = {job.name: job.state for job in listing.jobs}
    assert states in ({"good": "hung"}, {"good": "hung", "bad": "running"})
    assert not any("Cannot" in fault for fault in listing.faults)
    assert len(json.dumps(listing, default=vars, allow_nan=False)) < 4000
    assert peak_bytes < 16 << 20


def test_malformed_records_leave_the_last_sound_heartbeat(tmp_path):
    rank = Rank(tmp_path).log(STUCK)
    bad_logs.wrong_numbers(rank)
    bad_logs.deep_json(rank)
    bad_logs.append(rank, b"\x20\0\0\0\0\0\0\0torn")
    assert [job.state for job in JobScanner(tmp_path, 60).scan().jobs] == ["hung"]


@pytest.mark.parametrize(
    "header", [{"world_size": 10**12}, {"rank": -1}, {"host": "a", "gpu_uuid": 5}, {"format": 2}]
)
def test_a_header_that_makes_no_sense_is_passed_over(tmp_path, header):
    Rank(tmp_path, **header).log(STUCK)
    assert JobScanner(tmp_path, 60).scan() == JobListing()


def test_links_are_not_followed(tmp_path):
    real = Rank(tmp_path / "private").log(MOVING)
    jobs = tmp_path / "runs/jobs"
    (jobs / "c/rank0-cpu").mkdir(parents=True)
    (jobs / "b").mkdir()
    (jobs / "a").symlink_to(real.directory.parent)
    (jobs / "b/rank0-cpu").symlink_to(real.directory)
    (jobs / "b/jobs").symlink_to(tmp_path / "private/jobs")
    (jobs / "c/rank0-cpu" / real.file.name).symlink_to(real.file)
    assert JobScanner(jobs.parent, 60).scan() == JobListing()


@as_root
def test_one_users_flood_hides_only_their_own_jobs(tmp_path, monkeypatch):
    monkeypatch.setattr(scanner, "_MOST_RUNS", 3)
    Rank(tmp_path, "good").log(STUCK)
    for rank in range(5):
        Rank(tmp_path, "flood", rank).log(MOVING)
    os.chown(tmp_path / "jobs/flood", 54321, -1)
    listing = JobScanner(tmp_path, 60).scan()
    assert [job.name for job in listing.jobs] == ["good"]
    assert listing.faults[0].startswith("The logs of 54321 in ")


def test_reading_stops_once_a_users_time_is_up(tmp_path, monkeypatch):
    monkeypatch.setattr(scanner, "_CPU_FOR_A_USER_S", -1)
    Rank(tmp_path).log(MOVING)
    listing = JobScanner(tmp_path, 60).scan()
    assert not listing.jobs
    assert "too many or too large" in listing.faults[0]


def test_the_daemon_gets_a_bounded_and_fair_choice_of_its_own_machines_jobs():
    def job(name, user, state="running", uuid="GPU-a"):
        rank = RankStatus(0, 1, None, "container", 1, uuid, None, None, 0.0, False)
        return JobStatus(name, user, name, 0.0, state, ranks=[rank])

    jobs = [job(f"flood{number}", "u1") for number in range(500)]
    jobs += [job("hung", "u1", "hung"), job("other", "u2"), job("elsewhere", "u3", uuid="GPU-z")]
    listing = for_daemon(JobListing(jobs), {"GPU-a"})
    assert [each.name for each in listing.jobs[:3]] == ["hung", "other", "flood0"]
    assert len(listing.jobs) == MOST_JOBS
    assert listing.faults == ["Over 64 jobs run here. The rest have no series and no alerts."]

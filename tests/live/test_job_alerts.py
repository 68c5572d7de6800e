"""The daemon's `job_hung` alert and its series for jobs."""

import json
import queue
from dataclasses import replace

import psutil

from gpumond.daemon.job_alerts import MOST_FOR_A_USER, JobAlerts
from gpumond.model.faults import Faults
from gpumond.model.health.job_status import JobStatus
from gpumond.model.points import Ending
from gpumond.sources.jobs.source import JobSource
from tests.standins.webhook import Webhook
from tests.support import bad_logs
from tests.support.daemons import is_gone, run, suspend
from tests.support.jobs import MOVING, STUCK, Rank
from tests.support.metrics import ANY_PORT, scrape
from tests.support.waiting import wait_until

RUNNING = JobStatus("gpt", "u1", "runs/jobs/gpt", 0.0, "running")
HUNG = replace(RUNNING, state="hung", cause="stuck_loader", rank=2, note="Rank 2 is stuck.")


def messages(looks, hold_s=10):
    """The looks are 5 s apart."""
    alerts = JobAlerts(hold_s)
    changes = (alerts.review(jobs, 5 * number, 0.0) for number, jobs in enumerate(looks))
    return [(number, each.message) for number, some in enumerate(changes) for each in some]


def test_it_fires_at_the_second_look_and_is_resolved_after_the_hold_time():
    assert messages([[HUNG], [RUNNING], [HUNG], [HUNG], [RUNNING], [HUNG], *[[RUNNING]] * 3]) == [
        (3, "Alert: job gpt of u1 hangs. Rank 2 is stuck."),
        (7, "Resolved: job gpt of u1 no longer hangs."),
    ]


def test_suspending_resolves_nothing_and_ending_does():
    looks = [[HUNG], [HUNG], *[[replace(RUNNING, state="suspended")]] * 5, [], []]
    assert messages(looks)[1:] == [(8, "Resolved: job gpt of u1 is gone.")]


def test_waiting_for_ranks_elsewhere_is_no_alert():
    assert not messages([[replace(HUNG, state="waiting", cause="missing_rank")]] * 4)


def test_one_user_cannot_raise_alerts_without_limit():
    jobs = [replace(HUNG, name=f"j{number}", began=number) for number in range(50)]
    said = messages([[*jobs, replace(HUNG, user="u2", began=-1)]] * 3)
    assert len(said) == MOST_FOR_A_USER + 1
    assert "of u2" in said[-1][1]


def test_a_hang_among_bad_logs_reaches_every_output(driver, start, tmp_path):
    rank = Rank(tmp_path / "runs", 'g"pt\n').log(STUCK)
    for spoil in bad_logs.SPOILERS:
        spoil(Rank(tmp_path / "runs", spoil.__name__).log(MOVING))
    with Webhook() as webhook:
        variables = {"GPUMOND_WEBHOOK": webhook.url, "GPUMOND_ALERT_HOLD": "0"}
        daemon = start("--prometheus", ANY_PORT, env=variables | {"no_proxy": "127.0.0.1"})
        name, user = 'g"pt\\n', psutil.Process().username()
        message = f"Alert: job {name} of {user} hangs. The run has been in load_shard (data.py:88)"
        daemon.wait_for_text(message)
        daemon.wait(lambda: any("hangs" in line for line in webhook.lines))
        (record,) = daemon.wait(lambda: daemon.records("job_incident", "host"))
        assert (record["kind"], record["alert"], record["job"]) == (
            "alert_firing",
            "job_hung",
            name,
        )
        (alert,) = daemon.wait(lambda: json.loads(run("status", "--json").stdout)["alerts"])
        assert (alert["alert"], alert["job"], alert["gpu_index"]) == ("job_hung", name, None)
        values = scrape(daemon).values(job_name=name, user=user)
        assert values.pop("gpumond_job_quiet_seconds") >= 400
        assert values == {
            "gpumond_job_step": 1204,
            "gpumond_job_step_seconds": 0.25,
            "gpumond_job_data_wait_seconds": 0.01,
            "gpumond_job_hung": 1,
            "gpumond_job_waiting": 0,
        }
        rank.log(Ending())
        daemon.wait(lambda: any("is gone" in line for line in webhook.lines))
        scrape(daemon, lambda page: not page.values(job_name=name))
    children = daemon.process.children()
    assert (daemon.stop(), len(children)) == (0, 2)
    assert all(map(is_gone, children))
    assert run("report", "--by", "gpu", tmp_path / "runs/host").stderr.count("Traceback") == 0


def test_samples_go_on_while_the_reader_is_stuck(driver, start, tmp_path):
    Rank(tmp_path / "runs").log(MOVING)
    daemon = start("--prometheus", ANY_PORT)
    scrape(daemon, lambda page: page.values(job_name="gpt"))
    (reader,) = (p for p in daemon.process.children() if "jobs.helper" in " ".join(p.cmdline()))
    suspend(reader)
    assert daemon.next_up(10)
    assert daemon.stop() == 0
    wait_until(lambda: is_gone(reader))


def test_a_reader_that_stalls_is_replaced_and_its_figures_are_withdrawn(tmp_path):
    Rank(tmp_path).log(MOVING)
    said, listings = [], queue.SimpleQueue()
    source = JobSource(tmp_path, 0.1, list, Faults(said.append), listings.put)
    try:
        assert listings.get(timeout=60).jobs
        reader = psutil.Process(*source.pids())
        source.answer_s = 0.2
        reader.suspend()
        wait_until(lambda: not listings.get(timeout=60).is_read)
        source.answer_s = 60
        wait_until(lambda: listings.get(timeout=60).jobs)
    finally:
        source.close(1)
    assert is_gone(reader)
    assert said == [
        "Cannot read the jobs' logs: their reader gave no answer in 0.2 s.",
        "The jobs' logs can be read again.",
    ]

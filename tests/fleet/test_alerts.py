"""When alerts fire and are resolved, and where they go."""

import dataclasses
import json
import re

import pytest

from gpumond.daemon.alert_rules import RULES
from gpumond.daemon.alerts import Alerts
from gpumond.daemon.settings import DaemonSettings
from gpumond.daemon.state import read_live_status
from gpumond.model.alerts import GPU_ALERTS
from gpumond.model.samples import Gpu, Incident, Owner, Process
from tests.standins.driver import GPU_IS_LOST
from tests.standins.webhook import SECRET, SILENCE
from tests.support.daemons import run
from tests.support.samples import sample, silence

HOLD = 12  # intervals of 5 s in the default minute
THERMAL_SLOWDOWN = 0x20


def memory(used_mib):
    return sample({"memory_used": used_mib, "memory/total_mib": 1100, "memory/reserved_mib": 100})


def heat(percent):
    return sample({"throttled/thermal_percent": percent, "temperature/celsius": 91})


def ecc(errors, remap_failed=0):
    return sample({"ecc/uncorrected_errors": errors, "ecc/remap_failed": remap_failed})


def xid(code, make=sample):
    return make(incidents=(Incident("xid", 0, 1e9, "", code),))


def no_xid():
    return sample({"health/xid": 0})


def holding(*processes):
    owner = Owner("u1", "python", slurm_job="7")
    held = (Process(pid, owner=owner, **fields) for pid, fields in enumerate(processes, 100))
    return sample(processes=tuple(held))


def changes(samples, **settings):
    """The step and the incident of each change, for samples that follow one another."""
    alerts = Alerts(DaemonSettings(None, **settings), say=lambda message: None)
    reviewed = [alerts.review(dataclasses.replace(s, step=n)) for n, s in enumerate(samples)]
    return [(s.step, incident) for s in reviewed for incident in s.incidents if incident.alert]


def story(samples, **settings):
    return [(step, incident.message) for step, incident in changes(samples, **settings)]


def test_each_alert_has_a_rule():
    assert tuple(RULES) == GPU_ALERTS


@pytest.mark.parametrize(
    ("name", "bad", "good", "delay", "words"),
    [
        ("gpu_lost", silence(), sample(), HOLD, "is out of service: it has fallen off the bus."),
        ("xid", xid(79), no_xid(), 0, "reports Xid 79: the GPU has fallen off the bus."),
        ("ecc", ecc(2), ecc(0), 0, "has uncorrectable memory errors (2)"),
        ("ecc", ecc(0, remap_failed=1), ecc(0), 0, "has bad memory that it cannot replace"),
        ("thermal", heat(10), heat(9), HOLD, "is slowed by heat 10% of the time, at 91 C"),
        ("memory_full", memory(950), memory(949), HOLD, "950 of 1000 MiB"),
        (
            "memory_idle",
            holding({"memory_mib": 24, "idle_s": 1800}, {"memory_mib": 1000, "idle_s": 4000}),
            holding({"memory_mib": 24, "idle_s": 1799}, {"memory_mib": 1000, "idle_s": 4000}),
            0,
            "1024 MiB held idle for 30 min by python (u1, Slurm job 7), PID 101, and 1 more.",
        ),
    ],
)
def test_an_alert_fires_once_and_is_resolved_once(name, bad, good, delay, words):
    samples = [good] * 20 + [bad] * 20 + [good] * 20
    (fired_at, fired), (resolved_at, resolved) = changes(samples)
    assert (fired_at, fired.kind, fired.alert) == (20 + delay, "alert_firing", name)
    assert (resolved_at, resolved.kind, resolved.alert) == (40 + HOLD, "alert_resolved", name)
    assert words in fired.message
    assert resolved.message.startswith("Resolved: GPU 0 ")
    assert not changes(samples, alerts=tuple(set(GPU_ALERTS) - {name}))


def test_what_is_shorter_than_the_hold_time_neither_fires_nor_resolves():
    flapping = ([heat(50)] * HOLD + [heat(0)] * HOLD) * 5
    assert not changes(flapping)
    assert [step for step, _ in changes([heat(50)] * (HOLD + 1) + flapping)] == [HOLD]


def test_the_thresholds_and_the_hold_time_are_settings():
    assert [step for step, _ in changes([memory(500)] * 9, alert_memory_percent=50)] == []
    settings = {"alert_memory_percent": 50, "alert_hold_s": 2.1, "interval_s": 0.3}
    assert [step for step, _ in changes([memory(500)] * 9, **settings)] == [7]
    assert len(changes([heat(0), heat(1)], alert_thermal_percent=0, alert_hold_s=0)) == 1
    small = holding({"memory_mib": 2, "idle_s": 5})
    assert changes([small], alert_idle_s=5, alert_idle_bytes=10**6)


@pytest.mark.parametrize("bad", [heat(50), memory(999), ecc(1), xid(48)])
def test_what_is_not_measured_resolves_nothing(bad):
    kinds = [i.kind for _, i in changes([bad] * 20 + [sample()] * 50)]
    assert kinds == ["alert_firing"]


def test_time_in_which_the_gpu_was_silent_does_not_count_as_held():
    assert not changes([heat(50), *[silence()] * 50, heat(50), heat(0)], alerts=("thermal",))


def test_the_xid_of_a_lost_gpu_stands_until_the_gpu_is_back():
    samples = [xid(79, silence), *[silence()] * 49, xid(48, silence), *[no_xid()] * 20]
    assert [(step, i.kind, i.code) for step, i in changes(samples, alerts=("xid",))] == [
        (0, "alert_firing", 79),
        (50, "alert_firing", 48),
        (51 + HOLD, "alert_resolved", 79),
        (51 + HOLD, "alert_resolved", 48),
    ]


def test_a_storm_of_one_xid_is_one_alert_and_hides_no_other():
    samples = [xid(31), no_xid()] * 50 + [xid(48)]
    assert [i.code for _, i in changes(samples)] == [31, 48]
    assert [i.code for _, i in changes(samples, alert_ignored_xids={31})] == [48]


def test_a_display_is_not_idle_memory_and_unknown_idleness_decides_nothing():
    assert not changes([holding({"memory_mib": 9000, "idle_s": 1e6, "compute": False})])
    idle, unknown = holding({"memory_mib": 9000, "idle_s": 1e6}), holding({"memory_mib": 9000})
    assert not changes([unknown] * 20)
    assert len(changes([idle] + [unknown] * 50)) == 1
    assert story([idle] + [holding()] * 20)[1] == (
        1 + HOLD,
        "Resolved: GPU 0 no longer has memory held idle.",
    )


def test_gpus_are_judged_apart():
    other = dataclasses.replace(heat(0), gpu=Gpu(1))
    assert [i.gpu_index for _, i in changes([heat(50), other] * 20)] == [0]


def test_every_alert_reaches_the_log_the_status_and_the_webhook(driver, start, webhook, tmp_path):
    (tmp_path / "c.toml").write_text(
        f'webhook = "{webhook.url}"\nalert_hold = "500ms"\nalert_idle_time = "100ms"\n'
    )
    driver.set(0, reasons=THERMAL_SLOWDOWN, used_mib=79_000, ecc_uncorrected=1, utilization=0)
    driver.set_processes(0, (4242, 78_000, 0))
    daemon = start("--config", "c.toml")

    def logged(kind):
        incidents = daemon.records("incident", 0) + daemon.records("incident", 1)
        return {incident["alert"] for incident in incidents if incident["kind"] == kind}

    def firing():
        status = daemon.wait(lambda: read_live_status(daemon.logdir))
        return {alert.alert for alert in status.alerts}

    daemon.next_entries(gpu=1, where=lambda entry: "health/xid" in entry.scalars)
    driver.fail(GPU_IS_LOST, gpu=1)
    daemon.next_down(gpu=1)
    driver.raise_xid(1, 79)
    daemon.wait(lambda: firing() == logged("alert_firing") == set(GPU_ALERTS))
    assert {"alert": "xid", "code": 79, "gpu_index": 1} in [
        {key: alert[key] for key in ("alert", "code", "gpu_index")}
        for alert in json.loads(run("status", "--json").stdout)["alerts"]
    ]
    assert "Alert: GPU 1 reports Xid 79" in run("status").stdout.partition("Firing")[2]

    driver.heal()
    driver.set(0, reasons=0, used_mib=1000, ecc_uncorrected=0)
    driver.set_processes(0)
    daemon.wait(lambda: logged("alert_resolved") == set(GPU_ALERTS) and not firing())

    def said():
        return re.findall(r"(?m)^gpumond: ((?:Alert|Resolved): .*)", daemon.output)

    daemon.wait(lambda: [line.partition("] ")[2] for line in webhook.lines] == said())
    assert "Resolved: GPU 1 is back." in said()


def test_a_silent_webhook_holds_up_nothing_and_its_url_is_written_nowhere(driver, start, webhook):
    webhook.answers = [404, SILENCE]
    driver.set(0, ecc_uncorrected=1)
    daemon = start(env={"GPUMOND_WEBHOOK": webhook.url, "GPUMOND_ALERT_HOLD": "0"})
    path = daemon.logdir / ".gpumond/status.json"
    daemon.wait(lambda: path.exists() and "the webhook: it answers HTTP 404." in path.read_text())
    status = path.read_text()
    driver.set(1, reasons=THERMAL_SLOWDOWN)
    daemon.wait(lambda: len(webhook.posts) == 2)
    daemon.next_up(3)
    assert daemon.stop() == 0
    assert "Posting alerts to the webhook" in daemon.output
    files = [path.read_bytes() for path in daemon.logdir.rglob("*") if path.is_file()]
    assert SECRET not in daemon.output + status + repr(daemon.entries()) + repr(files)

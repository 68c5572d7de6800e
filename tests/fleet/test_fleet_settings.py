"""The settings of the exporter, the alerts and the webhook, as people type them."""

import pytest

from gpumond.daemon.settings import load_settings
from gpumond.model.alerts import ALERTS
from gpumond.model.errors import SettingError
from tests.support.daemons import run

URL = "https://hooks.example.com/s3cr3t"


@pytest.fixture
def load(tmp_path):
    def load(text):
        (tmp_path / "c.toml").write_text(text)
        return load_settings({}, "c.toml")

    return load


@pytest.mark.parametrize(
    ("line", "field", "value"),
    [
        ("", "prometheus", None),
        *[(f"prometheus = {off}", "prometheus", None) for off in ("false", "0", '"off"', '""')],
        *[(f"prometheus = {p}", "prometheus", ("127.0.0.1", 9400)) for p in ("9400", '" :9400"')],
        ('prometheus = "0.0.0.0:9400"', "prometheus", ("0.0.0.0", 9400)),
        ('prometheus = "[::]:9400"', "prometheus", ("::", 9400)),
        ('prometheus = "Node-1.lan:80"', "prometheus", ("node-1.lan", 80)),
        (f'webhook = " {URL}\\n"', "webhook", URL),
        ('webhook = "off"', "webhook", None),
        *[(f"alerts = {all_}", "alerts", ALERTS) for all_ in ("true", '"ALL"')],
        *[(f"alerts = {none}", "alerts", ()) for none in ("false", '"none"', "[]")],
        ('alerts = ["xid", "gpu-lost"]', "alerts", ("gpu_lost", "xid")),
        ('alerts = "xid, ECC,"', "alerts", ("xid", "ecc")),
        ("alert_hold = 0", "alert_hold_s", 0),
        ('alert-hold = "5m"', "alert_hold_s", 300),
        ('alert_memory_percent = "90 %"', "alert_memory_percent", 90),
        ("alert_thermal_percent = 2.5", "alert_thermal_percent", 2.5),
        ('alert_idle_time = "2h"', "alert_idle_s", 7200),
        ('alert_idle_memory = "500MB"', "alert_idle_bytes", 5e8),
        ("alert_ignored_xids = [13, 31]", "alert_ignored_xids", {13, 31}),
        ('alert_ignored_xids = "13,31"', "alert_ignored_xids", {13, 31}),
    ],
)
def test_what_is_understood(load, line, field, value):
    assert getattr(load(line), field) == value


@pytest.mark.parametrize(
    ("line", "message"),
    [
        *[
            (f"prometheus = {address}", r"is not \[HOST:\]PORT")
            for address in ("true", "1", "65536", "-1", '"localhost"', '"::1:9400"', '"http://a:1"')
        ],
        ("dcgm_names = true", "needs a port"),
        ('alerts = "heat"', "Choose from all, none, gpu_lost"),
        ("[alerts]\nhold = 5", "go at the top level"),
        ("alert_hold = -1", "is negative"),
        ("alert_memory_percent = 0.95", "from 1 to 100"),
        ("alert_memory_percent = 101", "from 1 to 100"),
        ("alert_idle_memory = 1024", "with a unit"),
        ('alert_ignored_xids = "13-31"', "not a list of codes"),
    ],
)
def test_what_is_refused(load, line, message):
    with pytest.raises(SettingError, match=message):
        load(line)


@pytest.mark.parametrize(
    "text",
    [
        'webhook = "hooks.example.com/s3cr3t"',
        'webhook = "file:///s3cr3t"',
        'webhook = "https://example.com:s3cr3t/"',
        'webhook = "https://[s3cr3t/"',
        f'webhook = "{URL} x"',
        f'webhook = "{URL}é"',
        f'webhook = ["{URL}"]',
        f"webhook = {URL}",
        f'webhook = "{URL}',
        f'webhook =\n"{URL}"',
        f'web_hook = "{URL}"',
        f'alerts = "{URL}"',
        f'[alerts]\nwebhook = "{URL}"',
        f'[webhook]\nurl = "{URL}"',
    ],
)
def test_no_complaint_repeats_the_webhook(load, text):
    with pytest.raises(SettingError) as refusal:
        load(text)
    assert "s3cr3t" not in str(refusal.value)


def test_the_settings_do_not_show_the_webhook(load):
    assert "s3cr3t" not in repr(load(f'webhook = "{URL}"'))


def test_a_bad_setting_exits_2_with_one_line_and_writes_nothing(tmp_path):
    done = run("start", env={"GPUMOND_WEBHOOK": "s3cr3t"})
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)
    assert done.stderr.startswith("Error: GPUMOND_WEBHOOK is not a URL.")
    assert not list(tmp_path.iterdir())

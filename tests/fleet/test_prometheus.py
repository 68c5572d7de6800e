"""A real Prometheus scrapes eight daemons, with the files of deploy/."""

import json
import os
import re
import shutil
import subprocess
from dataclasses import replace
from urllib.parse import urlencode, urlsplit

import psutil
import pytest
import yaml

from tests.standins.driver import GPU_IS_LOST, Driver
from tests.support.daemons import CHECKOUT
from tests.support.jobs import MOVING, Rank
from tests.support.metrics import ANY_PORT, get, metrics_url, scrape
from tests.support.waiting import wait_until

pytestmark = pytest.mark.skipif(
    not (shutil.which("prometheus") and shutil.which("promtool")),
    reason="Prometheus is not installed",
)

RULES = CHECKOUT / "deploy/prometheus"
MACHINES, GPUS = 8, 8
GRAFANA_VARIABLES = {"$instance": ".*", "$__rate_interval": "1m", "$__range": "1h"}


def promtool(*arguments, page=None):
    done = subprocess.run(
        ["promtool", *arguments], input=page, capture_output=True, text=True, cwd=RULES
    )
    assert done.returncode == 0, done.stdout + done.stderr


class Prometheus:
    """The sample configuration and rules, with their times cut from minutes to seconds."""

    def __init__(self, directory, targets):
        config = yaml.safe_load((RULES / "prometheus.yml").read_text())
        config["global"] = {"scrape_interval": "2s", "evaluation_interval": "1s"}
        config["scrape_configs"][0]["static_configs"] = [{"targets": targets}]
        (directory / "prometheus.yml").write_text(yaml.safe_dump(config))
        rules = (RULES / "alerts.yml").read_text()
        (directory / "alerts.yml").write_text(re.sub(r"for: (\d+)m", r"for: \1s", rules))
        flags = {
            "config.file": directory / "prometheus.yml",
            "storage.tsdb.path": directory / "data",
            "web.listen-address": ANY_PORT,
        }
        self._log = directory / "log"
        with self._log.open("w") as log:
            command = ["prometheus", *(f"--{name}={value}" for name, value in flags.items())]
            self.process = psutil.Popen(command, stderr=log)

    def wait_until_ready(self):
        wait_until(lambda: "Server is ready" in self._log.read_text(), describe=self._log.read_text)
        port = re.search(r"Listening on\" address=\S+:(\d+)", self._log.read_text())[1]
        self._url = f"http://127.0.0.1:{port}/api/v1/query?"

    def query(self, expression):
        answer = json.loads(get(self._url + urlencode({"query": expression}))[2])
        assert answer["status"] == "success", (expression, answer)
        return [(row["metric"], float(row["value"][1])) for row in answer["data"]["result"]]

    def numbers(self, expression):
        return [value for _, value in self.query(expression)]


@pytest.fixture
def machines(nvml_library, start, tmp_path):
    """Each is a driver and its daemon. GPU 0 of each is held idle, and GPU 1 is at work."""
    machines = []
    Rank(tmp_path / "runs0").log(replace(MOVING, hang_after_s=None))
    for number in range(MACHINES):
        driver = Driver(tmp_path / f"driver{number}", nvml_library, GPUS)
        for gpu in range(GPUS):
            driver.set(gpu, uuid=b"GPU-%08x-1111-2222-3333-444444444444" % (number * GPUS + gpu))
        driver.set(0, utilization=0)
        driver.set_processes(0, (os.getpid(), 900, 0))
        driver.set_processes(1, (os.getpid(), 900, 51))
        options = {"logdir": tmp_path / f"runs{number}", "env": driver.environment, "interval": 1}
        machines.append((driver, start("--prometheus", ANY_PORT, "--dcgm-names", **options)))
    return machines


@pytest.fixture
def prometheus(machines, tmp_path):
    server = Prometheus(tmp_path, [urlsplit(metrics_url(daemon)).netloc for _, daemon in machines])
    try:
        server.wait_until_ready()
        yield server
    finally:
        server.process.kill()
        server.process.wait()


def dashboard_queries():
    dashboard = json.loads((CHECKOUT / "deploy/grafana/dashboard.json").read_text())
    for target in (target for panel in dashboard["panels"] for target in panel.get("targets", ())):
        yield re.sub(r"\$\w+", lambda name: GRAFANA_VARIABLES[name[0]], target["expr"])
    for variable in dashboard["templating"]["list"]:
        if variable["type"] == "query":
            metric, label = re.fullmatch(
                r"label_values\((\w+), (\w+)\)", variable["query"]
            ).groups()
            yield f'{metric}{{{label}!=""}}'


def test_a_fleet_fills_the_dashboard_and_a_lost_gpu_fires_its_rule(machines, prometheus):
    everyone = [MACHINES * GPUS]
    wait_until(lambda: prometheus.numbers("sum(gpumond_gpu_up)") == everyone)
    wait_until(lambda: prometheus.numbers("count(DCGM_FI_DEV_GPU_UTIL)") == everyone)
    queries = list(dashboard_queries())
    assert len(queries) > 20
    for query in queries:
        wait_until(
            lambda query=query: any(number >= 0 for number in prometheus.numbers(query)),
            describe=lambda query=query: query,
        )

    busy, observed = (
        f'rate(gpumond_gpu_{n}_seconds_total{{gpu="7"}}[1m])' for n in ("busy", "observed")
    )
    share = f"abs({busy} / {observed} - 0.57) < 0.001"
    wait_until(lambda: len(prometheus.query(share)) == MACHINES)

    driver, daemon = machines[5]
    driver.fail(GPU_IS_LOST, gpu=3)
    lost = {"alertname": "GpuLost", "instance": urlsplit(metrics_url(daemon)).netloc, "gpu": "3"}

    def firing():
        alerts = prometheus.query('ALERTS{alertstate="firing"}')
        return [{name: labels.get(name) for name in lost} for labels, _ in alerts]

    wait_until(lambda: firing() == [lost], describe=firing)
    its_series = prometheus.query(f'{{instance="{lost["instance"]}",gpu="3",alertname=""}}')
    assert [(labels["__name__"], value) for labels, value in its_series] == [("gpumond_gpu_up", 0)]
    driver.heal()
    wait_until(lambda: not firing(), describe=firing)


def test_promtool_accepts_our_own_names_and_the_rules_use_no_others(driver, start):
    driver.set(0, utilization=0)
    driver.set_processes(0, (os.getpid(), 900, 0))
    Rank("runs").log(MOVING)
    daemon = start("--prometheus", ANY_PORT)
    scrape(daemon, lambda page: "gpumond_gpu_xid_errors_total" in page.values(gpu="0"))
    driver.raise_xid(0, 31)
    needed = set(re.findall(r"gpumond_\w+", (RULES / "alerts.yml").read_text()))
    page = scrape(daemon, lambda page: page.values().keys() >= needed)
    promtool("check", "metrics", page=page.text)


def test_each_rule_has_a_test_that_passes():
    rules, tests = ((RULES / name).read_text() for name in ("alerts.yml", "alerts_test.yml"))
    assert set(re.findall(r"alert: (\w+)", rules)) == set(re.findall(r"alertname: (\w+)", tests))
    promtool("test", "rules", "alerts_test.yml")


def test_the_dashboards_means_hold_where_the_interval_does_not_divide_the_scrape_period(tmp_path):
    """Intervals of 10 s, scraped every 15 s, in each of which every counter rises by 5."""
    queries = [query for query in dashboard_queries() if query.startswith("rate(")]
    counters = {name for query in queries for name in re.findall(r"gpumond_\w+", query)}
    sampled_s = [15 * scrape // 10 * 10 for scrape in range(4, 20)]

    def series(name):
        share = 1 if "observed" in name else 0.5
        return {"series": name, "values": " ".join(str(share * s) for s in sampled_s)}

    half = [{"labels": "{}", "value": 0.5}]
    checks = [
        {"expr": f"round({query}, 0.01)", "eval_time": at, "exp_samples": half}
        for query in queries
        for at in ("121s", "136s")
    ]
    case = {"interval": "15s", "input_series": list(map(series, counters))}
    (tmp_path / "test.yml").write_text(json.dumps({"tests": [case | {"promql_expr_test": checks}]}))
    promtool("test", "rules", tmp_path / "test.yml")
    assert len(queries) == 6


def test_the_sample_configuration_is_valid():
    promtool("check", "config", "prometheus.yml")

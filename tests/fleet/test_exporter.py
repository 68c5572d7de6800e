"""What a daemon serves to Prometheus."""

import dataclasses
import gzip
import json
import re
import socket

import pytest

from gpumond.daemon.tracker import GpuTracker
from gpumond.model.faults import Faults
from gpumond.model.metrics.catalogue import GPU_METRICS
from gpumond.model.metrics.prometheus import DCGM_SERIES, GPU_SERIES, sum_of
from gpumond.model.samples import Incident, Owner, Process
from gpumond.model.status import Status
from gpumond.sinks.prometheus.listener import listen
from gpumond.sinks.prometheus.listener import metrics_url as url_of
from gpumond.sinks.prometheus.owners import MOST_OWNERS
from gpumond.sinks.prometheus.sink import PrometheusSink
from gpumond.sinks.status import StatusSink
from gpumond.sources.source import GpuReading
from tests.standins.driver import GPU_IS_LOST, uuid_of
from tests.standins.driver_state import STALL
from tests.support.daemons import run, run_python
from tests.support.metrics import ANY_PORT, Page, get, metrics_url, scrape
from tests.support.samples import GPU, sample, silence

MIB = 2**20


class Exporter:
    """The sink, fed by hand."""

    def __init__(self):
        self.latest, self.said, self.stuck = StatusSink(), [], False
        listener = listen("127.0.0.1", 0)
        self.url = url_of(listener)
        self.sink = PrometheusSink(
            listener,
            status=lambda: Status("node", 1e9, "nvml", None, self.latest.read()[0], [], []),
            is_stuck=lambda: self.stuck,
            faults=Faults(self.said.append),
            dcgm_names=True,
        )

    def page_after(self, *samples):
        for one in samples:
            self.sink.write(one)
            self.latest.write(one)
        return Page(get(self.url)[2])


@pytest.fixture
def exporter():
    exporter = Exporter()
    yield exporter
    exporter.sink.close(60)


def test_every_tag_of_the_catalogue_is_served():
    served = {series.figure for series in GPU_SERIES}
    left_out = {m.tag for m in GPU_METRICS if not {m.tag, sum_of(m.tag)} & served}
    assert left_out == {"health/dropped_readings"}


def test_counters_cover_every_interval_by_its_true_length(exporter):
    def working(percent, span_s):
        values = {"utilization": percent, "throttled/thermal_percent": percent / 2}
        return sample({**values, "energy/joules": 100 * span_s}, span_s=span_s)

    page = exporter.page_after(
        working(100, 0.5), working(0, 5), silence(), sample(), working(50, 4)
    )
    values = page.values(gpu="0")
    assert values["gpumond_gpu_busy_seconds_total"] == pytest.approx(2.5)
    assert values["gpumond_gpu_observed_seconds_total"] == pytest.approx(9.5)
    assert values["gpumond_gpu_thermal_throttled_seconds_total"] == pytest.approx(1.25)
    assert values["gpumond_gpu_energy_joules_total"] == pytest.approx(950)
    assert values["DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION"] == pytest.approx(950_000)
    assert values["gpumond_gpu_utilization_ratio"] == pytest.approx(0.5)


def test_what_is_no_longer_measured_is_absent_and_so_is_its_counter(exporter):
    page = exporter.page_after(sample({"utilization": 50, "health/xid": 0}), sample())
    assert page.values(gpu="0").keys() == {
        "gpumond_gpu_up",
        "gpumond_gpu_info",
        "gpumond_gpu_sample_timestamp_seconds",
    }


def test_a_silent_gpu_keeps_only_the_xid_that_may_have_caused_it(exporter):
    last = sample({"health/up": 0, "health/xid": 2}, incidents=(Incident("xid", 0, 7.0, "", 79),))
    page = exporter.page_after(sample({"utilization": 50}), last, silence())
    assert page.values(gpu="0") == {
        "gpumond_gpu_up": 0,
        "gpumond_gpu_xid_errors_total": 2,
        "gpumond_gpu_last_xid_code": 79,
        "gpumond_gpu_last_xid_timestamp_seconds": 7,
        "DCGM_FI_DEV_XID_ERRORS": 79,
    }


def test_an_xid_hides_none_before_it_and_the_last_code_is_the_last_to_come(exporter):
    tracker = GpuTracker(GPU, Faults(lambda message: None), lambda pid: Owner(), None)
    samples = []
    for step, codes in enumerate([(48,), (31, 43, 31)]):
        for code in codes:
            tracker.note_xid(code, 7.0 + step)
        samples.append(
            tracker.sample(GpuReading(0, step, 5.0, {"utilization": 1}), step, 9, "nvml")
        )
    page = exporter.page_after(*samples)
    times = {s.labels["code"]: s.value for s in page.samples if "code" in s.labels}
    assert times == {"48": 7, "31": 8, "43": 8}
    assert page.values()["gpumond_gpu_last_xid_code"] == 31


def test_usage_is_added_up_by_user_job_and_pod(exporter):
    job, pod = Owner("u1", "a", slurm_job="7"), Owner("u2", "b", container="c", pod="p")
    processes = (
        Process(1, 100, 10, owner=job, idle_s=0),
        Process(2, 200, 0, owner=dataclasses.replace(job, program="other"), idle_s=60),
        Process(3, 300, 0, owner=pod, idle_s=90),
        Process(4, None, None, owner=pod, idle_s=30),
        Process(5, 50, 0, compute=False, idle_s=1e6),
    )
    page = exporter.page_after(sample(processes=processes))

    def usage(**labels):
        return {k.removeprefix("gpumond_owner_"): v for k, v in page.values(**labels).items()}

    assert usage(user="u1", slurm_job="7") == pytest.approx(
        {"processes": 2, "memory_bytes": 300 * MIB, "utilization_ratio": 0.1, "idle_seconds": 0}
    )
    assert usage(user="u2", pod_uid="p") == {"processes": 2, "idle_seconds": 30}
    assert "idle_seconds" not in usage(user="(unknown)")


def test_owners_are_bounded_and_their_sum_holds(exporter):
    crowd = tuple(Process(n, n, owner=Owner("u", slurm_job=str(n))) for n in range(1, 501))
    page = exporter.page_after(sample(processes=crowd))
    held = [s for s in page.samples if s.name == "gpumond_owner_memory_bytes"]
    assert len(held) == MOST_OWNERS + 1
    assert sum(s.value for s in held) == sum(range(501)) * MIB
    assert page.values(slurm_job="500")
    assert page.values(user="(others)")["gpumond_owner_processes"] == 500 - MOST_OWNERS


def test_names_stay_text(exporter):
    gpu = dataclasses.replace(GPU, name='a"} 1\nb\udcff')
    page = exporter.page_after(sample(gpu=gpu, processes=(Process(1, owner=Owner('é"\\')),)))
    assert page.labels("gpumond_gpu_info")[0]["name"] == r'a"} 1\nb\udcff'
    assert page.labels("gpumond_owner_processes")[0]["user"] == 'é"\\'


def test_a_stuck_daemon_fails_its_probe_and_serves_nothing_old(exporter):
    probe = exporter.url.replace("metrics", "healthz")
    assert [get(probe)[0], get(exporter.url)[0], get(exporter.url + "/x")[0]] == [200, 200, 404]
    exporter.stuck = True
    assert [get(probe)[0], get(exporter.url)[0]] == [503, 503]


def test_a_page_that_cannot_be_built_is_said_once(exporter):
    exporter.latest.write(sample({"fan/percent": "no number"}))
    assert [get(exporter.url)[0] for _ in range(3)] == [500] * 3
    assert len(exporter.said) == 1
    assert exporter.page_after(sample()).values()["gpumond_gpus"] == 1


def test_the_page_is_compressed_for_those_who_ask(exporter):
    _, headers, body = get(exporter.url + "?x=1", headers={"Accept-Encoding": "br, gzip"})
    assert headers["Content-Encoding"] == "gzip"
    assert gzip.decompress(body) == get(exporter.url, headers={"Accept-Encoding": "gzip;q=0"})[2]


def test_a_daemon_serves_the_cards_figures_under_both_names(driver, start):
    driver.set(1, remapped_corrected=4, remapped_rows=5)
    daemon = start("--prometheus", ANY_PORT, "--dcgm-names")
    names = {series.name for series in (*GPU_SERIES, *DCGM_SERIES)}
    page = scrape(daemon, lambda page: page.values(gpu="1").keys() >= names)
    ours = {
        "utilization_ratio": 0.51,
        "sm_active_ratio": 0.4,
        "memory_used_bytes": 1001 * MIB,
        "memory_free_bytes": 78_399 * MIB,
        "power_watts": 300,
        "sm_clock_hertz": 1.98e9,
        "fan_speed_ratio": 0.35,
        "pcie_receive_bytes_per_second": 200 * MIB,
        "ecc_corrected_errors_total": 3,
        "xid_errors_total": 0,
    }
    device = {
        "GPU_UTIL": 51,
        "MEM_COPY_UTIL": 25,
        "ENC_UTIL": 7,
        "DEC_UTIL": 9,
        "FB_USED": 1001,
        "FB_FREE": 78_399,
        "FB_RESERVED": 600,
        "GPU_TEMP": 61,
        "MEMORY_TEMP": 66,
        "POWER_USAGE": 300,
        "SM_CLOCK": 1980,
        "MEM_CLOCK": 2619,
        "XID_ERRORS": 0,
        "PCIE_REPLAY_COUNTER": 2,
        "CORRECTABLE_REMAPPED_ROWS": 4,
        "UNCORRECTABLE_REMAPPED_ROWS": 5,
        "ROW_REMAP_FAILURE": 0,
    }
    profile = {
        "GR_ENGINE_ACTIVE": 0.51,
        "SM_ACTIVE": 0.4,
        "PIPE_TENSOR_ACTIVE": 0.1,
        "DRAM_ACTIVE": 0.08,
        "PCIE_TX_BYTES": 100 * MIB,
        "PCIE_RX_BYTES": 200 * MIB,
    }
    values = page.values(gpu="1")
    for prefix, some in {
        "gpumond_gpu_": ours,
        "DCGM_FI_DEV_": device,
        "DCGM_FI_PROF_": profile,
    }.items():
        assert {name: values[prefix + name] for name in some} == pytest.approx(some)
    assert page.labels("gpumond_gpu_up")[1] == {"gpu": "1", "uuid": uuid_of(1)}
    assert page.labels("DCGM_FI_DEV_GPU_UTIL")[1] == {
        "gpu": "1",
        "UUID": uuid_of(1),
        "pci_bus_id": "00000000:02:00.0",
        "device": "nvidia1",
        "modelName": "NVIDIA Stand-in",
        "Hostname": socket.gethostname(),
        "hostname": socket.gethostname(),
        "DCGM_FI_DRIVER_VERSION": "580.178.04",
    }
    url = metrics_url(daemon)
    assert json.loads(run("status", "--json").stdout)["daemon"]["metrics_url"] == url
    assert daemon.stop() == 0
    assert "Traceback" not in daemon.output


@pytest.mark.parametrize(("fault", "gpu"), [(GPU_IS_LOST, 1), (STALL, -1)])
def test_a_silent_gpu_vanishes_and_comes_back_with_its_counters(driver, start, fault, gpu):
    busy = "gpumond_gpu_busy_seconds_total"
    daemon = start("--prometheus", ANY_PORT)
    before = scrape(daemon, lambda page: page.values(gpu="1").get(busy, 0) > 0.5)
    assert "DCGM" not in before.text
    driver.fail(fault, gpu=gpu)
    page = scrape(daemon, lambda page: page.values(gpu="1")["gpumond_gpu_up"] == 0)
    assert page.values(gpu="1") == {"gpumond_gpu_up": 0}
    assert get(metrics_url(daemon).replace("metrics", "healthz"))[0] == 200
    driver.heal()
    after = scrape(daemon, lambda page: busy in page.values(gpu="1"))
    assert after.values(gpu="1")[busy] > before.values(gpu="1")[busy]


def test_while_it_waits_for_the_driver_it_serves_that_it_has_no_gpus(driver, start):
    driver.remove()
    values = scrape(start("--wait", "--prometheus", ANY_PORT)).values()
    assert (values["gpumond_gpus"], values["gpumond_faults"]) == (0, 1)


def test_a_port_in_use_is_one_clear_line_and_nothing_is_written(driver, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        done = run("start", "--prometheus", port, "--detach")
    assert done.returncode == 1
    assert re.fullmatch(rf"Error: .* 127.0.0.1:{port}: another program has that .*\n", done.stderr)
    assert not (tmp_path / "runs").exists()


def test_without_a_port_or_a_webhook_nothing_of_theirs_is_loaded(driver):
    done = run_python(
        "import sys, gpumond.cli\n"
        "gpumond.cli.main(['start', '--duration', '0.1'], standalone_mode=False)\n"
        "print(*sys.modules)"
    )
    loaded = set(done.stdout.split())
    assert "gpumond.daemon.alerts" in loaded
    assert not loaded & {"prometheus_client", "asyncio", "ssl", "http.client"}

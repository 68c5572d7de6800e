"""What the daemon logs for cards of each kind, and by which method."""

import json
import os
import subprocess
import sys
import time

import pytest

from gpumond.model.metrics.catalogue import GPU_METRICS, HOST_METRICS, METRICS
from gpumond.sources.owners import OwnerLookup
from tests.standins.driver import NOT_SUPPORTED, UNKNOWN, build_library
from tests.standins.driver_state import MPS_CLIENT
from tests.support.daemons import run, suspend
from tests.support.logs import texts

EVERYTHING = {
    "utilization": 50,
    "utilization/sm": 40,
    "utilization/occupancy": 20,
    "utilization/tensor": 10,
    "utilization/dram": 8,
    "utilization/memory": 25,
    "utilization/encoder": 7,
    "utilization/decoder": 9,
    "memory_used": 1000,
    "memory_used/peak": 1000,
    "memory/total_mib": 80_000,
    "memory/reserved_mib": 600,
    "power/watts": 300,
    "power/limit_watts": 700,
    "temperature/celsius": 61,
    "temperature/memory_celsius": 66,
    "fan/percent": 35,
    "clocks/sm_mhz": 1980,
    "clocks/memory_mhz": 2619,
    "throttled/power_percent": 0,
    "throttled/thermal_percent": 0,
    "throttled/hardware_percent": 0,
    "pcie/tx_mib_per_s": 100,
    "pcie/rx_mib_per_s": 200,
    "pcie/generation": 5,
    "pcie/lanes": 16,
    "pcie/replays": 2,
    "nvlink/tx_mib_per_s": 1000,
    "nvlink/rx_mib_per_s": 2000,
    "ecc/corrected_errors": 3,
    "ecc/uncorrected_errors": 0,
    "ecc/remapped_rows": 0,
    "ecc/remapped_corrected": 0,
    "ecc/remapped_uncorrected": 0,
    "ecc/remap_pending": 0,
    "ecc/remap_failed": 0,
    "processes/count": 0,
    "health/up": 1,
    "health/xid": 0,
}
GPM_ONLY = {f"utilization/{name}" for name in ("sm", "occupancy", "tensor", "dram")}
NVML_ONLY = GPM_ONLY | {"pcie/replays", "health/xid"} | {t for t in EVERYTHING if "per_s" in t}


def latest(daemon, tags):
    """The newest value of each tag, once all of `tags` have been logged."""

    def merged():
        values = {tag: v for entry in daemon.entries() for tag, v in entry.scalars.items()}
        return values if values.keys() >= set(tags) else None

    return daemon.wait(merged)


def assert_logs(daemon, lacking=(), **changed):
    expected = {tag: v for tag, v in (EVERYTHING | changed).items() if tag not in lacking}
    values = latest(daemon, expected)
    values.pop("energy/joules")
    for tag, value in values.items():
        from_counter = "nvlink" in tag  # a counter over the time between two clock readings
        assert value == pytest.approx(expected[tag], rel=0.3 if from_counter else 1e-6), tag
    assert "gpumond:" not in daemon.output


def methods(daemon):
    return daemon.records("gpu")[-1]["methods"]


def test_nvml_gives_the_whole_catalogue(driver, start):
    daemon = start(interval=1)
    assert_logs(daemon)
    occasional = {"energy/joules", "health/dropped_readings"}
    assert {metric.tag for metric in GPU_METRICS} == EVERYTHING.keys() | occasional
    for entry in daemon.entries():
        span_s = entry.records("sample")[0]["span_s"]
        assert entry.scalars["energy/joules"] == pytest.approx(300 * span_s, rel=1e-3)


def test_nvidia_smi_gives_the_same_tags_and_units(driver, start):
    assert_logs(start("--source=smi", interval=1), lacking=NVML_ONLY)


def test_a_card_without_gpm_gives_what_it_has(driver, start):
    driver.set(0, has_gpm=0)
    assert_logs(start(interval=1), lacking=GPM_ONLY)


@pytest.mark.parametrize("fault", [NOT_SUPPORTED, UNKNOWN])
def test_a_method_that_is_not_needed_is_not_missed(driver, start, fault):
    """GPM gives the NVLink traffic, and the sample buffer the power."""
    driver.fail(fault, "nvmlDeviceGetFieldValues")
    driver.fail(fault, "nvmlDeviceGetTotalEnergyConsumption")
    daemon = start("--gpus=0", interval=5)
    latest(daemon, ["nvlink/tx_mib_per_s", "power/watts"])
    missed = daemon.records("gpu")[-1]["unavailable"]
    assert missed.keys() == {"power cap counter", "temperature/memory_celsius"}


def test_an_old_driver_gives_what_it_has(driver, start, tmp_path):
    old = {"LD_LIBRARY_PATH": str(build_library(tmp_path, old=True))}
    v1_memory = {"memory_used": 1600, "memory_used/peak": 1600}
    assert_logs(start(interval=1, env=old), GPM_ONLY | {"memory/reserved_mib"}, **v1_memory)


@pytest.mark.parametrize("source", ["nvml", "smi"])
def test_a_board_without_memory_or_its_sensor_logs_no_zeros(driver, start, source):
    driver.set(0, total_mib=0, reserved_mib=0, used_mib=0, memory_celsius=0)
    lacking = {tag for tag in EVERYTHING if tag.startswith("memory") or "memory_celsius" in tag}
    assert_logs(
        start("--source", source, interval=1), lacking | (NVML_ONLY if source == "smi" else set())
    )


@pytest.mark.parametrize("source", ["nvml", "smi"])
def test_a_mig_card_gives_its_whole_and_its_processes(driver, start, source):
    driver.set(0, mig=1)
    driver.set_processes(0, (4_000_001, 100, 0), (4_000_001, 20, 0))
    daemon = start("--source", source, interval=1)
    values = latest(daemon, ["process_memory_mib/slot_0"])
    assert (values["memory_used"], values["process_memory_mib/slot_0"]) == (1000, 120)
    assert not values.keys() & {"utilization", "process_utilization/slot_0"}
    assert not values.keys() & {"utilization/encoder", "utilization/decoder", "ecc/remap_failed"}
    assert daemon.records("gpu")[0]["mig"]


@pytest.mark.parametrize(
    ("flags", "broken", "method", "points"),
    [
        ([], None, "GPM", 3),
        (["--no-gpm"], None, "sample buffer", 6),
        (["--no-gpm"], "nvmlDeviceGetSamples", "sub-sampling", 15),
        (["--source=smi"], None, "sub-sampling", 10),
    ],
)
def test_a_bursty_load_reads_as_its_mean(driver, start, flags, broken, method, points):
    """One reading would mostly be 0 or 100."""
    driver.set(0, utilization=100, duty=0.4, period_s=2.0)
    driver.state.stamps_from_boot = True
    if broken:
        driver.fail(NOT_SUPPORTED, broken)
    daemon = start(*flags, "--gpus=0", interval=4)
    daemon.wait(daemon.entries)
    (entry,) = daemon.next_up(1)
    assert entry.scalars["utilization"] == pytest.approx(40, abs=points + 5)
    assert entry.scalars["power/watts"] == pytest.approx(180, abs=2 * points + 10)
    assert methods(daemon)["utilization"] == method


def test_without_a_power_buffer_the_energy_counter_is_used_and_a_reset_is_no_figure(driver, start):
    driver.fail(NOT_SUPPORTED, "nvmlDeviceGetSamples")
    daemon = start("--gpus=0", interval=5)
    daemon.wait(lambda: daemon.entries() and methods(daemon)["power/watts"] == "energy counter")
    assert daemon.values("power/watts")[-1] == pytest.approx(300, rel=0.05)
    driver.set(0, energy_origin_j=0)
    daemon.next_up(1)
    assert daemon.values("power/watts") == pytest.approx(
        [300] * len(daemon.values("power/watts")), rel=0.05
    )


@pytest.mark.parametrize("source", ["nvml", "smi"])
def test_a_spike_between_two_samples_is_in_the_peak(driver, start, source):
    daemon = start("--source", source, interval="1h")
    daemon.wait(daemon.entries)
    driver.set(0, used_mib=31_000)
    time.sleep(1.5)  # the spike itself
    driver.set(0, used_mib=1000)
    time.sleep(0.6)
    daemon.stop()
    assert daemon.values("memory_used/peak") == [1000, 31_000]
    assert daemon.values("memory_used") == [1000, 1000]


@pytest.mark.parametrize("source", ["nvml", "smi"])
def test_throttling_is_told_by_cause(driver, start, source):
    driver.set_gpu_count(4)
    for gpu, reasons in enumerate([0x4, 0x20, 0x48, 0x1]):
        driver.set(gpu, reasons=reasons)
    daemon = start("--source", source, interval=1)
    for gpu, shares in enumerate([(100, 0, 0), (0, 100, 0), (0, 100, 100), (0, 0, 0)]):
        scalars = daemon.wait(lambda gpu=gpu: daemon.entries(gpu)[1:])[0].scalars
        found = [
            scalars[f"throttled/{cause}_percent"] for cause in ("power", "thermal", "hardware")
        ]
        assert found == pytest.approx(shares, rel=0.3)


@pytest.mark.parametrize("source", ["nvml", "smi"])
def test_a_card_with_no_work_is_not_throttled(driver, start, source):
    driver.set_gpu_count(4)
    driver.set(0, utilization=0, reasons=0x1)  # as the RTX 2080 Super was captured
    driver.set(1, utilization=0, reasons=0x4)
    driver.set(2, utilization=2, reasons=0x5)  # it draws a desktop
    driver.set(3, utilization=100, duty=0.3, period_s=0.37)
    for gpu in range(4):
        driver.set(gpu, has_gpm=0, counts_idle_as_capped=1)
    daemon = start("--source", source, interval=1)
    for gpu in range(4):
        capped = daemon.wait(lambda gpu=gpu: daemon.values("throttled/power_percent", gpu)[1:])
        assert set(capped) == {0}


@pytest.mark.parametrize("source", ["nvml", "smi"])
def test_impossible_readings_are_dropped_and_counted(driver, start, source):
    driver.set(0, limit_watts=115, busy_watts=590, utilization=255)
    driver.set(1, limit_watts=210, busy_watts=229)
    daemon = start("--source", source, interval=0.5)
    daemon.next_up(2, gpu=1)
    for entry in daemon.next_up(2):
        assert not entry.scalars.keys() & {"power/watts", "energy/joules", "utilization"}
        assert entry.scalars["health/dropped_readings"] > 1
    assert set(daemon.values("power/watts", gpu=1)) == {229}
    assert not daemon.values("health/dropped_readings", gpu=1)


def test_a_name_that_cannot_be_decoded_costs_only_the_name(driver, start):
    driver.set(0, name=b"\xf8\x95")
    assert_logs(start(interval=1))


@pytest.mark.parametrize(("error", "lines"), [(UNKNOWN, 1), (NOT_SUPPORTED, 0)])
def test_one_read_fails_alone_is_said_once_and_comes_back(driver, start, error, lines):
    daemon = start()
    daemon.next_up()
    driver.fail(error, "nvmlDeviceGetTemperature", gpu=0)
    without = daemon.next_entries(4, where=lambda e: "temperature/celsius" not in e.scalars)
    assert any("memory_used" in entry.scalars for entry in without)
    driver.heal()
    daemon.next_entries(2, where=lambda e: "temperature/celsius" in e.scalars)
    assert daemon.output.count("GPU 0: cannot read temperature/celsius: Unknown Error.") == lines
    daemon.wait_for_text("temperature/celsius can be read again", lines)


def test_when_gpm_fails_the_buffer_takes_over_until_it_is_back(driver, start):
    daemon = start(interval=0.5)
    daemon.next_up()
    driver.fail(UNKNOWN, "nvmlGpmSampleGet")
    daemon.wait(lambda: methods(daemon)["utilization"] == "sample buffer")
    driver.heal()
    daemon.wait(lambda: methods(daemon)["utilization"] == "GPM")
    assert set(daemon.values("utilization")) == {50}


def test_each_xid_is_counted_once_and_explained(driver, start):
    daemon = start()
    daemon.next_entries(where=lambda entry: "health/xid" in entry.scalars, gpu=1)
    for code in [31] * 50 + [79, 9999]:
        driver.raise_xid(1, code)
    daemon.wait_for_text("Xid 9999. Look it up")
    daemon.next_up(3, gpu=1)
    assert (sum(daemon.values("health/xid", 0)), sum(daemon.values("health/xid", 1))) == (0, 52)
    incidents = [i for i in daemon.records("incident", 1) if i["kind"] == "xid"]
    assert sum(incident["count"] for incident in incidents if incident["code"] == 31) == 50
    assert "GPU 1 reports Xid 79: the GPU has fallen off the bus." in daemon.output
    assert "fallen off the bus" in "".join(texts(daemon.logdir / "gpu_1", "incidents"))


def test_an_applications_error_is_told_as_that_with_who_was_on_the_card(driver, start):
    driver.set_processes(0, (4_000_001, 500, 50))
    daemon = start()
    daemon.next_entries(where=lambda entry: "health/xid" in entry.scalars)
    driver.raise_xid(0, 31)
    driver.raise_xid(0, 48)
    daemon.wait_for_text("Xid 48")
    ours, of_the_card = (
        line
        for line in daemon.output.splitlines()
        if ": GPU 0 reports" in line and "Alert" not in line
    )
    assert "Xid 31, an application's error:" in ours
    assert ours.endswith("PID 4000001.")
    assert "application" not in of_the_card
    assert "PID" not in of_the_card


def test_mps_clients_are_listed_and_not_called_idle(driver):
    server, client, other = 4_000_001, 4_000_002, 4_000_003
    driver.set_processes(0, (server, 30, 50), (client, 9000, 0, MPS_CLIENT), (other, 700, 0))
    driver.set(1, utilization=0)
    driver.set_processes(1, (server, 30, 0), (client, 9000, 0, MPS_CLIENT))
    busy, idle = (
        {process["pid"]: process for process in gpu["processes"]}
        for gpu in json.loads(run("status", "--json").stdout)["gpus"]
    )
    assert (busy[client]["memory_mib"], busy[client]["compute"]) == (9000, True)
    assert busy[client]["utilization"] is busy[client]["idle_s"] is None
    assert busy[other]["idle_s"] > 0
    assert idle[client]["idle_s"] > 0


def test_memory_faults_are_incidents_once(driver, start):
    driver.set(0, ecc_uncorrected=2, remap_pending=1)
    daemon = start("--source=smi")
    daemon.next_up(3)
    kinds = [incident["kind"] for incident in daemon.records("incident")]
    faults = [kind for kind in kinds if not kind.startswith(("gpu_", "alert_"))]
    assert faults == ["ecc", "remap_pending"]
    assert "2 uncorrectable memory errors" in daemon.output


@pytest.mark.skipif(not OwnerLookup().sees_host_pids, reason="in a container, owners are unknown")
def test_processes_are_logged_as_plain_text_without_their_secrets(driver, start):
    rename = "open('/proc/self/comm', 'w').write('<b>[a](b)\\x1b|*'); print(flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", rename, "--token=hunter2"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={**os.environ, "KEY": "hunter2"},
    ) as user:
        user.stdout.readline()
        driver.set_processes(0, (user.pid, 900, 40), (4_000_001, -1, 0, 1))
        daemon = start(interval=1)
        values = latest(daemon, ["process_utilization/slot_0"])
        user.stdin.write(b"\n")
    assert (values["process_memory_mib/slot_0"], values["processes/count"]) == (900, 2)
    assert values["process_utilization/slot_0"] == pytest.approx(40)
    first, second = daemon.records("process")
    assert (first["pid"], first["program"]) == (user.pid, "<b>[a](b)\\x1b|*")
    assert second.pop("first_seen") == pytest.approx(time.time(), abs=100)
    assert second == {"pid": 4_000_001, "compute": False, "slot": 1}
    driver.set_processes(0)
    daemon.wait(lambda: any("exited" in record for record in daemon.records("sample")))
    started, exited = texts(daemon.logdir / "gpu_0", "processes")
    assert (started.count("Started"), exited.count("Exited")) == (2, 2)
    assert not set("<[|*\x1b") & set(started)
    assert (
        "hunter2"
        not in repr(daemon.entries()) + (daemon.logdir / ".gpumond/status.json").read_text()
    )


def test_the_host_and_the_daemons_own_cost_are_logged(driver, start):
    daemon = start(interval=1)
    scalars = daemon.wait(lambda: daemon.entries("host"))[0].scalars
    on_any_machine = {m.tag for m in HOST_METRICS if not m.tag.startswith(("disk", "net", "rdma"))}
    assert on_any_machine <= scalars.keys() <= METRICS.keys()
    family = [daemon.process, *daemon.process.children()]
    resident_mib = sum(process.memory_info().rss for process in family) / 2**20
    assert scalars["daemon/rss_mib"] == pytest.approx(resident_mib, rel=0.2)
    assert resident_mib < 90


@pytest.mark.parametrize("source", ["nvml", "smi"])
def test_a_job_within_one_long_interval_is_logged(driver, start, source):
    driver.set_processes(0, (4_000_001, 900, 40))
    daemon = start("--source", source, "--duration=12", interval="1h")
    daemon.wait(daemon.entries)
    driver.set_processes(0, (4_000_002, 900, 40))
    time.sleep(7)  # the job itself, over one listing
    driver.set_processes(0)
    assert daemon.popen.wait(60) == 0
    assert 4_000_002 in [record["pid"] for record in daemon.records("process")]
    assert [row[0] for row in daemon.records("sample")[-1]["exited"]] == [4_000_001, 4_000_002]


def test_a_buffer_that_was_read_too_late_gives_no_mean(driver, start):
    daemon = start("--gpus=0", interval=4)
    daemon.wait(daemon.entries)
    (helper,) = daemon.process.children()
    suspend(helper)
    time.sleep(3.5)  # the power buffer is 2.4 s deep
    helper.resume()
    late = daemon.wait(lambda: daemon.entries()[1:])[0].scalars
    assert late["utilization"] == 50
    assert "power/watts" not in late
    daemon.next_entries(where=lambda entry: entry.scalars.get("power/watts") == 300)


@pytest.mark.parametrize("loses_helper", [False, True])
def test_a_failing_list_of_graphics_processes_is_no_exit(driver, start, loses_helper):
    driver.set_processes(0, (4_000_001, 900, 0, 1))
    daemon = start("--source=nvml")
    latest(daemon, ["process_memory_mib/slot_0"])
    driver.fail(UNKNOWN, "nvmlDeviceGetGraphicsRunningProcesses_v3")
    daemon.wait_for_text("cannot read graphics processes")
    if loses_helper:
        (helper,) = daemon.process.children()
        helper.kill()
        daemon.wait_for_text("Sampling again")
    daemon.next_up(2)
    assert set(daemon.values("processes/count")) == {1}


@pytest.mark.parametrize("kind", ["Graphics", "MPSCompute"])
def test_a_list_that_the_driver_never_gives_costs_no_other(driver, kind):
    driver.set_processes(0, (4_000_001, 900, 0))
    driver.fail(UNKNOWN, f"nvmlDeviceGet{kind}RunningProcesses_v3")
    (process,) = json.loads(run("status", "--json").stdout)["gpus"][0]["processes"]
    assert (process["pid"], process["memory_mib"]) == (4_000_001, 900)

"""The real daemon process, through the faults of GPUs and of the driver."""

import signal
import time

import pytest

from gpumond.logs import layout
from gpumond.logs.reader import read_header
from gpumond.sources.children import MAX_CHILDREN
from tests.standins.driver import GPU_IS_LOST, NO_PERMISSION, UNKNOWN, VERSION_MISMATCH, uuid_of
from tests.standins.driver_state import CRASH, HANG, STALL
from tests.support.daemons import is_gone
from tests.support.logs import texts


def headers(daemon, gpu=0):
    return [read_header(path) for path in layout.event_files(daemon.logdir / f"gpu_{gpu}")]


def wait_for_source(daemon, source):
    daemon.wait(lambda: headers(daemon) and headers(daemon)[-1].source == source)
    return daemon.next_up()


@pytest.mark.parametrize("fault", [STALL, HANG, GPU_IS_LOST], ids=["stall", "hang", "off the bus"])
def test_one_gpu_is_set_aside_and_resumes_while_the_others_go_on(driver, start, fault):
    driver.set_gpu_count(3)
    daemon = start(interval=1)
    daemon.next_up(gpu=1)
    driver.fail(fault, gpu=1)
    downs = daemon.next_down(2, gpu=1)
    assert all(entry.scalars == {"health/up": 0} for entry in downs)
    last_up = [entry for entry in daemon.entries(1) if entry.scalars["health/up"]][-1]
    assert downs[0].step <= last_up.step + 3
    driver.set(1, used_mib=7777)
    driver.heal()
    assert daemon.next_up(gpu=1)[0].scalars["memory_used"] == 7777
    assert set(daemon.values("health/up", gpu=2)) == {1}
    assert set(daemon.values("memory_used", gpu=2)) == {1002}
    steps = [entry.step for entry in daemon.entries(2)]
    assert len(steps) >= 0.8 * (steps[-1] - steps[0])
    daemon.wait_for_text("GPU 1 answers again.")
    assert daemon.output.count("is down") == 1
    assert [i["kind"] for i in daemon.records("incident", 1)] == ["gpu_down", "gpu_up"]


def test_a_gpu_that_is_off_the_bus_at_a_start_or_restart_takes_no_other_down(driver, start):
    driver.set_gpu_count(3)
    driver.fail(GPU_IS_LOST, gpu=0)
    daemon = start("--source=nvml")
    for gpu in (1, 2):
        daemon.next_entries(gpu=gpu, where=lambda entry: "health/xid" in entry.scalars)
    assert set(daemon.values("health/up", 0)) == {0}
    assert set(daemon.values("health/up", 2)) == {1}
    driver.fail(GPU_IS_LOST, gpu=1)
    driver.reload()
    driver.set(2, used_mib=7777)
    daemon.next_entries(3, gpu=2, where=lambda entry: entry.scalars.get("memory_used") == 7777)


def test_a_hang_of_the_whole_driver_marks_every_gpu_down_and_stopping_works(driver, start):
    daemon = start()
    daemon.next_up()
    (helper,) = daemon.process.children()
    driver.fail(HANG)
    driver.script_smi(mode="hang")
    daemon.next_down(12, gpu=0)
    daemon.next_down(gpu=1)
    children = daemon.process.children()
    assert len(children) <= MAX_CHILDREN
    assert helper.num_threads() <= 5
    assert daemon.stop() == 0
    assert all(map(is_gone, children))


def test_stopping_works_while_the_first_open_hangs(driver, start):
    driver.fail(HANG)
    daemon = start()
    daemon.wait(lambda: driver.state.inits)
    assert daemon.stop() == 0
    assert not daemon.logdir.exists()


def test_an_xid_from_a_stuck_gpu_is_kept(driver, start):
    daemon = start(interval="1h")
    daemon.wait(daemon.entries)
    driver.fail(HANG, gpu=0)
    driver.raise_xid(0, 79)
    daemon.wait_for_text("Xid 79")
    daemon.stop()
    assert sum(daemon.values("health/xid")) == 1


def test_a_gpu_that_is_lost_from_the_start_keeps_its_number(driver, start):
    driver.fail(GPU_IS_LOST, gpu=0)
    daemon = start()
    daemon.next_down(gpu=0)
    assert daemon.next_up(gpu=1)[0].scalars["memory_used"] == 1001
    driver.heal()
    assert daemon.next_up(gpu=0)[0].scalars["memory_used"] == 1000
    assert [header.gpu_uuid for header in headers(daemon)] == [None, uuid_of(0)]


def test_cards_that_a_cgroup_denies_are_left_out_and_the_rest_numbered_from_0(driver, start):
    driver.set_gpu_count(4)
    (instance,) = driver.set_instances(3, {1: "3g.40gb"})
    for denied in (0, 2):
        driver.fail(NO_PERMISSION, "nvmlDeviceGetHandleByIndex_v2", gpu=denied)
    daemon = start("--source=nvml", "--gpus", f"0,{instance}")
    runs = {"gpu_0": 1001, "gpu_1": 1003, f"gpu_1_mig_3g.40gb_{instance[4:12]}": 101}
    for name, used_mib in runs.items():
        assert daemon.next_up(gpu=name)[0].scalars["memory_used"] == used_mib
    assert {path.name for path in daemon.logdir.glob("gpu_*")} == runs.keys()
    assert f"  GPU 1 MIG 1  NVIDIA Stand-in MIG 3g.40gb  {instance}" in daemon.output
    assert "is down" not in daemon.output


def test_a_working_session_is_kept_when_no_new_one_can_be_had(driver, start):
    daemon = start("--source=nvml")
    daemon.next_up()
    (helper,) = daemon.process.children()
    driver.fail(4, "nvmlInitWithFlags")
    driver.fail(GPU_IS_LOST, gpu=1)
    daemon.wait(lambda: driver.state.inits >= 3)
    daemon.next_up(gpu=0)
    assert not is_gone(helper)


@pytest.mark.parametrize(
    ("fault", "call"),
    [(CRASH, "*"), (CRASH, "nvmlGpmMetricsGet"), (VERSION_MISMATCH, "*")],
    ids=["crash", "crash after opening", "upgrade"],
)
def test_when_nvml_breaks_it_uses_nvidia_smi_and_returns(driver, start, fault, call):
    daemon = start(interval=0.5)
    daemon.next_up()
    driver.fail(fault, call)
    wait_for_source(daemon, "smi")  # its first sample may be too short to have means
    (whole,) = daemon.next_entries(where=lambda entry: "utilization" in entry.scalars)
    assert whole.scalars["utilization"] == 50
    driver.heal()
    wait_for_source(daemon, "nvml")
    daemon.wait_for_text("NVML works again")
    daemon.wait(lambda: len(daemon.process.children()) == 1)
    steps = [entry.step for entry in daemon.entries()]
    assert steps == sorted(set(steps))


def test_a_helper_that_is_frozen_is_replaced(driver, start):
    daemon = start()
    daemon.next_up()
    (helper,) = daemon.process.children()
    helper.send_signal(signal.SIGSTOP)
    daemon.wait(lambda: is_gone(helper))
    daemon.next_up()


def test_a_reload_that_reorders_the_cards_renumbers_nothing(driver, start):
    daemon = start()
    daemon.next_up()
    driver.reload()
    daemon.next_down()
    driver.remove()
    driver.reload()
    driver.swap_cards(0, 1)
    driver.heal()
    daemon.next_up(2)
    assert set(daemon.values("memory_used")) == {1000}
    assert {header.gpu_uuid for header in headers(daemon)} == {uuid_of(0)}


def test_a_change_of_card_over_a_restart_is_announced(driver, start):
    first = start()
    first.next_up()
    first.stop()
    driver.swap_cards(0, 1)
    second = start()
    second.next_up(2)
    second.wait_for_text(
        f"GPU 0 is now the card {uuid_of(1)}. Earlier points of gpu_0 are of {uuid_of(0)}."
    )
    assert [i["kind"] for i in second.records("incident")].count("gpu_changed") == 1
    assert "is now the card" in texts(second.logdir / "gpu_0", "incidents")[0]
    assert [header.gpu_uuid for header in headers(second)] == [uuid_of(0), uuid_of(1)]


def test_with_wait_it_retries_until_the_driver_comes(driver, start):
    driver.remove()
    daemon = start("--wait")
    daemon.wait(lambda: driver.state.inits >= 3)
    driver.heal()
    daemon.next_up()
    assert daemon.output.count("Waiting for the NVIDIA driver") == 1
    assert daemon.output.count("The NVIDIA driver is here") == 1


@pytest.mark.parametrize("source", ["nvml", "smi"])
def test_what_was_read_before_a_gpu_failed_does_not_pass_for_the_interval(driver, start, source):
    daemon = start("--source", source, "--gpus=0", interval=5)
    daemon.wait(daemon.entries)
    time.sleep(1)  # so that the interval has good readings
    driver.fail(UNKNOWN, gpu=0)
    driver.script_smi(lost=[0])
    assert daemon.wait(lambda: daemon.entries()[1:])[0].scalars == {"health/up": 0}


def test_a_successor_waits_for_the_healthy_gpus_interval(driver, start):
    driver.fail(GPU_IS_LOST, gpu=1)
    daemon = start(interval=6)
    daemon.wait(daemon.entries)
    driver.set(0, used_mib=31_000)
    time.sleep(1.2)  # the spike itself
    driver.set(0, used_mib=1000)
    driver.heal()
    assert daemon.wait(lambda: daemon.entries()[1:])[0].scalars["memory_used/peak"] == 31_000
    daemon.next_up(gpu=1)


def test_after_a_crash_the_rest_of_an_interval_does_not_pass_for_the_whole(driver, start):
    daemon = start("--source=nvml", "--gpus=0", interval=8)
    daemon.wait(daemon.entries)
    time.sleep(4.2)
    daemon.process.children()[0].kill()
    scalars = daemon.wait(lambda: daemon.entries()[1:])[0].scalars
    assert not scalars.keys() & {"utilization", "memory_used/peak", "energy/joules", "health/xid"}


def test_a_slow_start_is_no_fault(driver, start):
    driver.fail(STALL, "nvmlDeviceGetHandleByUUID")
    daemon = start(interval="1h")
    daemon.wait_for_text("Watching")
    time.sleep(1)
    driver.heal()
    assert daemon.wait(daemon.entries)[0].scalars["utilization"] == 50


@pytest.mark.parametrize("wanted", ["0,1", f"{uuid_of(0)},{uuid_of(1)}"])
def test_with_wait_one_missing_gpu_does_not_stop_the_others(driver, start, wanted):
    driver.state.gpu_count = 1
    daemon = start("--wait", "--gpus", wanted)
    daemon.next_up(gpu=0)
    daemon.next_down(gpu=1)
    driver.state.gpu_count = 2
    assert daemon.next_up(gpu=1)[0].scalars["memory_used"] == 1001


def test_a_uuid_may_be_that_of_a_card_that_does_not_answer(driver, start):
    driver.fail(GPU_IS_LOST, gpu=0)
    start("--gpus", uuid_of(0)).next_down(gpu=0)


def test_waiting_ends_with_the_duration(driver, start):
    driver.remove()
    daemon = start("--wait", "--duration=1")
    assert daemon.popen.wait(60) == 1
    assert "No NVIDIA GPU can be read" in daemon.output

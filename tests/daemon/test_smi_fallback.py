"""The daemon on nvidia-smi, with each of its known habits."""

import contextlib
import subprocess

import psutil
import pytest

from gpumond.model.errors import DriverError
from gpumond.sources.children import Children
from gpumond.sources.smi import program
from tests.standins.driver import NOT_LOADED, uuid_of
from tests.support.daemons import is_gone, run


def loops(driver):
    return [call for call in driver.smi_calls() if "-lms" in call]


def loop_process(daemon):
    for child in daemon.process.children():
        with contextlib.suppress(psutil.NoSuchProcess):  # a listing of processes has just ended
            if "-lms" in child.cmdline():
                return child
    raise AssertionError("no loop is running")


def test_it_falls_back_with_one_line_and_keeps_one_loop_running(driver, start):
    driver.fail(NOT_LOADED)
    daemon = start()
    daemon.next_up(12)
    complaints = [line for line in daemon.output.splitlines() if "NVML" in line]
    assert complaints == [
        "gpumond: NVML cannot be used (Driver Not Loaded); using nvidia-smi instead."
    ]
    assert len(loops(driver)) == 1
    assert loop_process(daemon).ppid() == daemon.pid  # no shell between


def test_a_broken_binding_is_a_reason_too(driver, start, tmp_path):
    (tmp_path / "pynvml.py").write_text("raise ImportError('half installed')")
    daemon = start()  # `python -m` puts the working directory on the path
    daemon.next_up()
    assert "NVML cannot be used (ImportError: half installed)" in daemon.output


def test_fields_that_an_old_driver_lacks_are_left_out(driver, start):
    driver.script_smi(unknown=["power.draw.instant", "memory.reserved", "mig.mode.current"])
    scalars = start("--source=smi").next_up()[0].scalars
    assert scalars["power/watts"] == 300
    assert "memory/reserved_mib" not in scalars


def test_valid_rows_count_among_noise_whatever_the_exit_status(driver, start):
    noise = ["WARNING: infoROM is corrupted at gpu 0000:00:04.0", "", "Xid \udcff, 79"]
    cells = {"temperature.gpu": "[GPU requires reset]"}
    driver.script_smi(noise=noise, code=14, newline="\r\n", cells=cells)
    daemon = start("--source=smi")
    scalars = daemon.next_up()[0].scalars
    assert scalars["utilization"] == 50
    assert "temperature/celsius" not in scalars
    daemon.wait(lambda: daemon.values("processes/count"))


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        (9, "driver is not loaded"),
        (12, "library is missing"),
        (18, "differ in version"),
        (15, "exited with status 15: What it said"),
        (6, "exited with status 6: What it said"),
    ],
)
def test_its_exit_statuses_are_explained(driver, code, cause):
    driver.script_smi(exit=[code, "What it said"])
    done = run("start", "--source=smi")
    assert done.returncode == 1
    assert cause in done.stderr


@pytest.mark.parametrize("fails_all", [False, True])
def test_with_one_gpu_lost_the_others_go_on_and_it_comes_back(driver, start, fails_all):
    driver.set_gpu_count(3)
    daemon = start("--source=smi")
    daemon.next_up()
    driver.script_smi(lost=[1], lost_fails_all=fails_all)
    daemon.next_down(gpu=1)
    assert daemon.next_up(2, gpu=2)[-1].scalars["memory_used"] == 1002
    driver.heal()
    assert daemon.next_up(2, gpu=1)[-1].scalars["memory_used"] == 1001


@pytest.mark.parametrize("lost", [0, 2])
def test_a_gpu_that_is_lost_from_the_start_is_down_until_it_answers(driver, start, lost):
    driver.set_gpu_count(3)
    driver.script_smi(lost=[lost], lost_fails_all=True)
    daemon = start("--source=smi")
    daemon.next_down(gpu=lost)
    daemon.next_up(gpu=1)
    driver.heal()
    daemon.next_up(gpu=lost)
    assert uuid_of(lost) in ",".join(loops(driver)[-1])


@pytest.mark.parametrize("slowness", [{"delay_s": 4}, {"start_s": 2}], ids=str)
def test_a_slow_one_is_not_restarted_nor_taken_for_a_dead_gpu(driver, start, slowness):
    driver.script_smi(**slowness)
    daemon = start("--source=smi", interval=0.5)
    daemon.next_up(3)
    assert len(loops(driver)) == 1
    assert set(daemon.values("health/up")) == {1}


@pytest.mark.parametrize("mode", ["hang", "rubbish", "one line", "cut"])
def test_one_that_misbehaves_is_replaced_with_back_off_in_bounded_memory(driver, start, mode):
    daemon = start("--source=smi")
    daemon.next_up()
    first, resident = loop_process(daemon), daemon.process.memory_info().rss
    driver.script_smi(mode=mode)
    downs = daemon.next_down(8)
    assert all(entry.scalars == {"health/up": 0} for entry in downs)
    assert daemon.process.memory_info().rss < resident + (20 << 20)
    assert len(loops(driver)) < 8
    driver.heal()
    daemon.next_up()
    assert is_gone(first)
    assert set(daemon.values("memory_used")) == {1000}


def test_one_that_dies_is_started_again(driver, start):
    daemon = start("--source=smi")
    daemon.next_up()
    loop_process(daemon).kill()
    daemon.wait_for_text("Lost nvidia-smi: it was killed by signal 9")
    daemon.wait_for_text("Sampling again")
    daemon.next_up()


def test_a_call_that_hangs_is_given_up_and_killed(driver, monkeypatch):
    monkeypatch.setattr(program, "CALL_TIMEOUT_S", 0.5)
    driver.script_smi(mode="hang")
    children = Children()
    with pytest.raises(DriverError, match=r"no answer in 0\.5 s"):
        program.Smi(children).take_inventory()
    children.close(60)
    assert children.pids() == []


def test_one_hung_gpu_does_not_hide_the_others(driver, monkeypatch):
    monkeypatch.setattr(program, "CALL_TIMEOUT_S", 3)
    driver.script_smi(hung=[0])
    inventory = program.Smi(Children()).take_inventory()
    assert [gpu.uuid for gpu in inventory.gpus] == [None, uuid_of(1)]


def test_on_wsl_it_is_found_off_the_path(driver, monkeypatch):
    found = subprocess.check_output(["which", "nvidia-smi"], text=True).strip()
    monkeypatch.setenv("PATH", "/nowhere")
    monkeypatch.setattr(program, "_WSL_DIRECTORY", "/nowhere")
    with pytest.raises(DriverError, match="not found on PATH"):
        program.Smi(Children())
    monkeypatch.setattr(program, "_WSL_DIRECTORY", found.removesuffix("/nvidia-smi"))
    assert program.Smi(Children()).take_inventory().answering == {uuid_of(0), uuid_of(1)}

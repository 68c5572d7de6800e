"""MIG instances as devices of their own, through the real daemon process."""

import json
import os

import pytest

from gpumond.daemon.selection import CudaVisible, parse_selection, select, select_instances
from gpumond.logs import layout
from gpumond.logs.reader import read_header
from gpumond.logs.retention import Retention
from gpumond.model.errors import SettingError
from gpumond.model.samples import Gpu, MigInstance
from tests.standins.driver import GPU_IS_LOST, uuid_of
from tests.support.daemons import run
from tests.support.logs import values
from tests.support.metrics import ANY_PORT, scrape

both_sources = pytest.mark.parametrize("source", ["nvml", "smi"])
LARGE, SMALL, PID = "3g.40gb", "1g.10gb", 4_000_001


def run_of(uuid, profile, gpu=0):
    return f"gpu_{gpu}_mig_{profile}_{uuid[4:12]}"


def gpus_in_status():
    return {gpu["gpu"]["uuid"]: gpu for gpu in json.loads(run("status", "--json").stdout)["gpus"]}


@pytest.fixture
def instances(driver):
    """A large one with a process, and a small one without, on GPU 0."""
    large, small = driver.set_instances(0, {2: LARGE, 9: SMALL})
    driver.set(large, used_mib=9000)
    driver.set_processes(large, (PID, 8900, 0))
    driver.set(small, utilization=0, used_mib=9)
    return large, small


@both_sources
def test_each_instance_has_a_run_of_its_own_without_privileges(driver, start, instances, source):
    large, small = run_of(instances[0], LARGE), run_of(instances[1], SMALL)
    driver.state.unprivileged = 1
    daemon = start("--source", source)
    daemon.wait(lambda: all(daemon.values("processes/count", name) for name in (large, small)))
    daemon.next_up(2, small)
    assert daemon.stop() == 0
    assert "gpumond:" not in daemon.output
    assert set(os.listdir(daemon.logdir)) == {".gpumond", "host", "gpu_0", "gpu_1", large, small}
    expected = {"memory_used": 9000, "memory/total_mib": 40_000, "process_memory_mib/slot_0": 8900}
    if source == "nvml":
        expected |= {"utilization": 12, "utilization/sm": 8, "utilization/tensor": 2}
    for tag, value in expected.items():
        assert set(values(daemon.logdir / large, tag)) == {value}, tag
    assert set(daemon.values("memory_used", small)) == {9}
    assert set(daemon.values("processes/count", small)) == {0}
    assert not daemon.values("power/watts", large)
    assert set(daemon.values("power/watts")) == {300}
    assert not daemon.values("memory_used")
    header = read_header(layout.event_files(daemon.logdir / large)[0])
    assert (header.gpu_uuid, header.card_uuid, header.gpu_instance) == (instances[0], uuid_of(0), 2)


def test_status_has_a_row_for_each_and_lists_a_process_once(instances):
    rows = [" ".join(line.split()) for line in run("status").stdout.splitlines()]
    assert rows[3].startswith("0 Stand-in")
    assert rows[3].endswith("MIG")
    assert rows[4] == "0 MIG 2 3g.40gb 12% 8% 9000/40000 - - in use"
    assert rows[5].endswith("free")
    (process,) = (row for row in rows if str(PID) in row)
    assert process.startswith(f"0 MIG 2 {PID}")


def test_free_gives_instances_unless_a_whole_card_is_free(driver, instances):
    driver.set(0, has_gpm=0)
    for source in ("nvml", "smi"):
        assert run("status", "--free", env={"GPUMOND_SOURCE": source}).stdout == f"{instances[1]}\n"
    driver.set(1, utilization=0, used_mib=1)
    assert run("status", "--free").stdout == f"{uuid_of(1)}\n"


@both_sources
def test_a_changed_layout_never_mixes_histories(driver, start, instances, source):
    old, kept = run_of(instances[0], LARGE), run_of(instances[1], SMALL)
    full = {"GPUMOND_ALERT_MEMORY_PERCENT": "20", "GPUMOND_ALERT_HOLD": "0"}
    daemon = start("--source", source, env=full)
    daemon.wait_for_text("Alert: GPU 0 MIG 2 is nearly out of memory")
    successor, _ = driver.set_instances(0, {2: "2g.20gb", 9: SMALL})  # it gets the old one's handle
    new = run_of(successor, "2g.20gb")
    daemon.wait(lambda: daemon.values("memory_used", new))
    daemon.wait(
        lambda: gpus_in_status().keys() == {uuid_of(0), uuid_of(1), successor, instances[1]}
    )
    assert json.loads(run("status", "--json").stdout)["alerts"] == []
    daemon.next_up(gpu=kept)
    assert set(daemon.values("memory_used", old)) == {9000}
    assert set(daemon.values("memory_used", new)) == {102}
    kinds = [incident["kind"] for incident in daemon.records("incident", old)]
    assert kinds[-2:] == ["mig_removed", "alert_resolved"]
    assert "GPU 0 MIG 2 is gone" in daemon.output
    daemon.wait(lambda: not any(old in file.path for file in daemon.process.open_files()))
    assert "GPU 0 MIG 2 is new: NVIDIA Stand-in MIG 2g.20gb" in daemon.output


@both_sources
def test_mig_mode_may_go_and_come_back_while_the_daemon_runs(driver, start, source):
    (uuid,) = driver.set_instances(1, {1: LARGE})
    name = run_of(uuid, LARGE, gpu=1)
    daemon = start("--source", source)
    daemon.next_up(gpu=name)
    driver.set(1, mig=0)
    daemon.wait_for_text("GPU 1 MIG 1 is gone")
    daemon.wait(lambda: not daemon.records("gpu", 1)[-1]["mig"])
    driver.set(1, mig=1)
    daemon.wait_for_text("GPU 1 MIG 1 is new")
    daemon.next_up(gpu=name)
    steps = [entry.step for entry in daemon.entries(name)]
    assert steps == sorted(set(steps))


def test_instances_go_down_and_come_back_with_their_card_under_one_alert(driver, start, instances):
    name = run_of(instances[0], LARGE)
    daemon = start("--source=nvml", env={"GPUMOND_ALERT_HOLD": "0"})
    daemon.next_up(gpu=name)
    driver.fail(GPU_IS_LOST, gpu=0)
    daemon.next_down(3, gpu=name)
    driver.heal()
    daemon.next_up(gpu=name)
    assert daemon.output.count("Alert: GPU 0") == 1
    assert "is gone" not in daemon.output


def test_an_xid_names_its_instance_and_the_process_on_it(driver, start, instances):
    daemon = start()
    daemon.next_entries(2, where=lambda entry: "health/xid" in entry.scalars)
    for gpu_instance in (2, 9):
        driver.raise_xid(0, 31, gpu_instance)
    daemon.wait(lambda: sum(daemon.values("health/xid")) == 2)
    first, second = (each for each in daemon.records("incident") if each["kind"] == "xid")
    assert (first["gpu_instance"], second["gpu_instance"]) == (2, 9)
    assert first["message"].startswith("GPU 0 MIG 2 reports Xid 31")
    assert str(PID) in first["message"]
    assert str(PID) not in second["message"]


def test_prometheus_has_series_for_each_under_both_names(driver, start):
    first, second, _ = driver.set_instances(0, {1: "1c.3g.40gb", (1, 1): "1c.3g.40gb", 9: SMALL})
    driver.set_processes(second, (PID, 500, 0))
    daemon = start("--prometheus", ANY_PORT, "--dcgm-names")
    page = scrape(daemon, lambda page: len(page.labels("gpumond_gpu_processes")) == 5)
    labels = {"gpu": "0", "uuid": first, "mig_instance": "1", "mig_profile": "1c.3g.40gb"}
    assert page.labels("gpumond_gpu_up")[:2] == [{"gpu": "0", "uuid": uuid_of(0)}, labels]
    assert page.values(uuid=first)["gpumond_gpu_memory_used_bytes"] == 101 * 2**20
    assert page.values()["gpumond_gpus"] == 2
    assert [each["mig_instance"] for each in page.labels("gpumond_owner_processes")] == ["1.1"]
    dcgm = [each for each in page.samples if each.name == "DCGM_FI_DEV_FB_USED"]
    told = [
        (each.labels.get("GPU_I_ID"), each.labels.get("GPU_I_PROFILE"), each.value) for each in dcgm
    ]
    assert told == [(None, None, 1000), ("1", LARGE, 101), ("9", SMALL, 109), (None, None, 1001)]
    assert (dcgm[1].labels["UUID"], dcgm[1].labels["modelName"]) == (uuid_of(0), "NVIDIA Stand-in")


def test_gpus_and_run_take_an_instances_uuid(start, instances, tmp_path):
    small = instances[1]
    daemon = start("--gpus", small)
    daemon.next_up(gpu=run_of(small, SMALL))
    daemon.next_up()
    assert {path.name for path in daemon.logdir.glob("gpu_*")} == {"gpu_0", run_of(small, SMALL)}
    done = run("run", "--logdir=own", "--", "true", env={"CUDA_VISIBLE_DEVICES": small})
    assert done.returncode == 0
    watched = {path.name for path in tmp_path.glob("own/jobs/*/gpu_*")}
    assert watched == {"gpu_0", run_of(small, SMALL)}


CARDS = [Gpu(index, uuid_of(index), "H100", mig=index > 0) for index in range(3)]
PARTS = [
    CARDS[index].with_instance(f"MIG-{index}{part}ab", MigInstance(uuid_of(index), part, 0, SMALL))
    for index in (1, 2)
    for part in (7, 8)
]


def labels_for(selection):
    labels = []
    for card in select(selection, CARDS + PARTS):
        parts = select_instances(selection, card, [p for p in PARTS if p.index == card.index])
        labels += [gpu.label for gpu in (card, *parts)]
    return ", ".join(labels)


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ("1", "1, 1 MIG 7, 1 MIG 8"),
        (uuid_of(2), "2, 2 MIG 7, 2 MIG 8"),
        ("mig-28AB, 0", "0, 2, 2 MIG 8"),
        ("MIG-17,MIG-28", "1, 1 MIG 7, 2, 2 MIG 8"),
    ],
)
def test_a_card_brings_its_instances_and_an_instance_its_card(text, labels):
    assert labels_for(parse_selection(text)) == labels


@pytest.mark.parametrize(
    ("entry", "labels"),
    [
        ("MIG-18ab", "1, 1 MIG 8"),
        (f"MIG-{uuid_of(2)}/7/0", "2, 2 MIG 7"),
        ("1", "1, 1 MIG 7, 1 MIG 8"),
    ],
)
def test_what_cuda_visible_devices_names(entry, labels):
    assert labels_for(CudaVisible([entry], in_bus_order=False)) == labels


@pytest.mark.parametrize(("text", "message"), [("MIG-99", "not found"), ("MIG-1", "start of 2")])
def test_an_instance_that_cannot_be_told_is_refused(text, message):
    with pytest.raises(SettingError, match=message):
        labels_for(parse_selection(text))


def test_old_files_of_an_instance_are_deleted_like_a_cards(tmp_path):
    directory = tmp_path / layout.instance_run(0, "1g.10gb+me", "MIG-0123abcd-ef")
    directory.mkdir()
    for stamp in range(3):
        (directory / layout.next_event_file([], 1e9 + stamp, layout.host_name())).touch()
    Retention(keep_s=1).apply(tmp_path, wall_time=1e10)
    assert len(layout.event_files(directory)) == 2

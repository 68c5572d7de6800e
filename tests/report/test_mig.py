"""The report of a job on a MIG instance, and the usage of a card that has some."""

import types

import pytest

from gpumond.logs import layout
from gpumond.logs.spool import Spool
from gpumond.model.samples import Gpu, Incident, MigInstance, Owner, Process, Sample
from gpumond.sinks.tensorboard import TensorBoardSink
from tests.report.simulation import EPOCH, log_gpu, own_process, running
from tests.standins import cuda

CARD = Gpu(0, cuda.uuid_of(0), "Stand-in", mig=True)
OURS, THEIRS = (
    CARD.with_instance(f"MIG-{n}{CARD.uuid[5:]}", MigInstance(CARD.uuid, n, 0, "3g.40gb"))
    for n in (1, 2)
)
BOBS = Process(7, 27_000, owner=Owner("bob", "python"))


@pytest.fixture(autouse=True)
def _on_the_node(monkeypatch):
    monkeypatch.setattr(layout, "host_name", lambda: "node")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def log_instance(logdir, gpu, count, utilization, process):
    values = {"health/up": 1, "utilization": utilization, "memory_used": process.memory_mib}
    sink = TensorBoardSink(Spool(logdir, capacity=count, say=print), 1.0)
    for step in range(count):
        sink.write(Sample(gpu, step, EPOCH + step + 1, 1.0, "nvml", values, processes=(process,)))
    sink.close(60)


def log_card(logdir, count, process, change=lambda second: {}):
    log_instance(logdir, OURS, count, 95, process)
    log_instance(logdir, THEIRS, count, 50, BOBS)
    log_gpu(
        logdir, count, lambda n: {"utilization": None, "processes": [process, BOBS]} | change(n)
    )


def train(logdir, monkeypatch, name=OURS.name, uuid=OURS.uuid, **options):
    """`name` and `uuid` are what CUDA says of the device."""
    properties = types.SimpleNamespace(name=name, uuid=uuid[4:], total_memory=40 << 30)
    monkeypatch.setattr(cuda.Cuda, "get_device_properties", lambda self, index: properties)
    with running(logdir, **options) as rank:
        for _ in rank.timer.steps(rank.loader(200)):
            rank.cnn_step()
    return own_process(rank, utilization=None)


@pytest.mark.parametrize(
    ("of_cuda", "visible", "host"),
    [
        ({}, "0", "a container"),
        ({"name": "Stand-in"}, "0", "a container"),
        ({"uuid": CARD.uuid}, OURS.uuid, "a container"),
        ({"uuid": CARD.uuid}, "0", "node"),
    ],
    ids=["by UUID", "whatever its prefix", "by CUDA_VISIBLE_DEVICES", "by PID"],
)
def test_a_job_is_joined_to_its_instance(logdir, report, monkeypatch, of_cuda, visible, host):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    log_card(logdir, 15, train(logdir, monkeypatch, host=host, **of_cuda))
    found = report()
    (gpu,) = found.gpus
    assert gpu.label.startswith("GPU 0 MIG 1")
    assert (gpu.uuid, gpu.ranks, gpu.utilization, gpu.watts) == (OURS.uuid, [0], 95, None)
    assert found.findings == []  # Bob's process on the other instance is no neighbour


def test_the_cards_heat_and_faults_are_the_jobs_and_a_neighbours_are_not(
    logdir, report, monkeypatch
):
    xids = [
        Incident("xid", 0, EPOCH + 5, "Xid", code, gpu_instance=gpu_instance)
        for code, gpu_instance in ((74, None), (94, 2), (31, 1))
    ]

    def change(second):
        return {"throttled/thermal_percent": 100, "incidents": xids if second == 5 else None}

    log_card(logdir, 15, train(logdir, monkeypatch), change)
    found = report()
    titles = [finding.title for finding in found.findings]
    assert titles == ["GPU 0 MIG 1 had a fault: Xid 74", "GPU 0 MIG 1 is slowed by heat"]
    assert [incident.code for incident in found.gpus[0].incidents] == [74, 31]


@pytest.mark.parametrize(
    ("by", "busy_hours"),
    [
        ("user", {"ada": 0.095, "bob": 0.05}),
        ("gpu", {"GPU 0": None, "GPU 0 MIG 1": 0.095, "GPU 0 MIG 2": 0.05}),
    ],
)
def test_usage_counts_the_instances_time_and_the_cards_energy(logdir, report, by, busy_hours):
    log_card(logdir, 360, Process(6, 9000, owner=Owner("ada", "python")))
    usage = report(by=by).usage
    assert {row.name: row.busy_gpu_hours for row in usage.accounts} == pytest.approx(busy_hours)
    assert (usage.total.unknown_gpu_hours, usage.total.kwh) == (0, pytest.approx(0.01))

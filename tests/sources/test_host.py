import os
import time
from collections import namedtuple
from types import SimpleNamespace

import psutil
import pytest

from gpumond.model.faults import Faults
from gpumond.sources import host

Times = namedtuple("Times", "user idle iowait guest")
MIB = 1 << 20


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Everything rises in step with `machine.t`."""
    machine = SimpleNamespace(t=0, said=[])
    for device in ("block/sda/device", "block/dm-0", "class/net/eth0/device", "class/net/br0"):
        (tmp_path / device).mkdir(parents=True)

    def counters(*names):
        moved = machine.t * MIB
        both = SimpleNamespace(
            read_bytes=moved, write_bytes=2 * moved, bytes_recv=3 * moved, bytes_sent=4 * moved
        )
        return dict.fromkeys(names, both)

    monkeypatch.setattr(host, "now", lambda: machine.t)
    monkeypatch.setattr(psutil, "cpu_times", lambda: Times(*(n * machine.t for n in (3, 6, 1, 2))))
    monkeypatch.setattr(psutil, "disk_io_counters", lambda **_: counters("sda", "sda1", "dm-0"))
    monkeypatch.setattr(psutil, "net_io_counters", lambda **_: counters("lo", "eth0", "br0"))
    machine.reader = host.HostReader(Faults(machine.said.append), None, tmp_path)
    return machine


def test_rates_count_each_byte_and_each_moment_once(machine):
    machine.t = 5
    span_s, values = machine.reader.read()
    assert span_s == 5
    assert 0 < values.pop("ram/used_mib") < values.pop("ram/total_mib")
    assert values == {
        "cpu/percent": 30,
        "cpu/iowait_percent": 10,
        "disk/read_mib_per_s": 1,
        "disk/write_mib_per_s": 2,
        "network/rx_mib_per_s": 3,
        "network/tx_mib_per_s": 4,
    }


def test_rdma_traffic_is_summed_over_the_ports_that_count_it(machine, tmp_path):
    def count(port, received, sent):
        counters = tmp_path / "class/infiniband" / port / "counters"
        counters.mkdir(parents=True, exist_ok=True)
        (counters / "port_rcv_data").write_text(f"{received}\n")
        (counters / "port_xmit_data").write_text(f"{sent}\n")

    for machine.t in (0, 5):
        words = machine.t * MIB // 4
        count("mlx5_0/ports/1", 100 * words, 10 * words)
        count("mlx5_1/ports/2", 200 * words, 20 * words)
        count("mlx5_2/ports/1", "N/A (no PMA)", "N/A (no PMA)")
        if not machine.t:
            reader = host.HostReader(Faults(machine.said.append), None, tmp_path)
    values = reader.read()[1]
    assert (values["rdma/rx_mib_per_s"], values["rdma/tx_mib_per_s"]) == (300, 30)
    assert (values["network/rx_mib_per_s"], machine.said) == (3, [])


def test_one_part_fails_alone_and_is_said_once(machine, monkeypatch):
    monkeypatch.setattr(psutil, "disk_io_counters", lambda **_: 1 / 0)
    for machine.t in (5, 10):
        values = machine.reader.read()[1]
        assert "cpu/percent" in values
        assert "disk/read_mib_per_s" not in values
    assert len(machine.said) == 1


def test_the_cpu_clock_of_a_process_is_its_cpu_time():
    assert time.process_time() <= host.cpu_time_s(os.getpid()) <= time.process_time()

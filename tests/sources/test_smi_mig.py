"""Reading MIG instances from nvidia-smi's text, as a real H100 printed it."""

import pytest

from gpumond.model.samples import Gpu, Process
from gpumond.sources.smi import mig
from tests.support.daemons import CHECKOUT

CAPTURE = CHECKOUT.parent / "shared/smi-captures/linux-x86_64__nvidia-h100-mig__590.48.01.txt"
CARD = Gpu(0, "GPU-00000000-0000-0000-0000-000000000000", "H100", mig=True)

pytestmark = pytest.mark.skipif(not CAPTURE.exists(), reason="the capture is not here")


def section(title):
    parts = CAPTURE.read_bytes().split(b"#" * 80 + b"\n")
    place = next(n for n, part in enumerate(parts) if part.startswith(f"# {title}".encode()))
    return parts[place + 1].splitlines(keepends=True)


@pytest.fixture
def listing():
    return mig.parse_listing(section("capabilities :: list"))


@pytest.mark.parametrize("ending", [b"\n", b"\r\n"])
def test_each_instance_has_the_printed_figures(listing, ending):
    lines = [line.replace(b"\n", ending) for line in section("load :: query (-q)")]
    states = mig.parse_details(lines, listing, [CARD])[CARD.uuid]
    assert [(s.gpu.label, s.gpu.instance.profile, s.gpu.uuid[:12]) for s in states] == [
        ("0 MIG 2", "3g.40gb", "MIG-00000000"),
        ("0 MIG 3", "2g.20gb", "MIG-00000001"),
        ("0 MIG 9", "1g.10gb", "MIG-00000002"),
        ("0 MIG 10", "1g.10gb", "MIG-00000003"),
    ]
    memory = [(s.values["memory_used"], s.values["memory/total_mib"]) for s in states]
    assert memory == [(11091, 40448), (17, 20096), (9, 9984), (9, 9984)]
    busy = (Process(21180, 2296), Process(21181, 1272), Process(21198, 7484))
    assert [state.processes for state in states] == [busy, (), (), ()]


def test_idle_instances_have_no_processes(listing):
    states = mig.parse_details(section("idle :: query (-q)"), listing, [CARD])[CARD.uuid]
    assert [state.processes for state in states] == [()] * 4


@pytest.mark.parametrize("index", [0, 3])
def test_a_layout_that_changed_between_the_two_calls_gives_nothing(listing, index):
    del listing[CARD.uuid][index]
    assert mig.parse_details(section("load :: query (-q)"), listing, [CARD]) == {}

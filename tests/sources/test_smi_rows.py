import math
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpumond.model.metrics.catalogue import METRICS
from gpumond.model.samples import Gpu, Process
from gpumond.sources.smi import rows
from tests.support.daemons import CHECKOUT

UUID = "GPU-00000000-1111-2222-3333-444444444444"
FIELDS = ("utilization.gpu", "memory.used", "power.draw")
CAPTURES = CHECKOUT.parent / "shared/smi-captures"
repeatable = settings(deadline=None, derandomize=True, database=None, max_examples=300)


def values(text, fields=FIELDS):
    row = rows.parse_row(text if isinstance(text, bytes) else text.encode(), fields)
    return None if row is None else dict(rows.values_of(row))


@pytest.mark.parametrize("cells", ["99, 883, 688.86\n", "99 %, 883 MiB, 688.86 W\r\n"])
def test_a_row_with_or_without_units_and_either_line_end(cells):
    assert values(f"{UUID}, {cells}") == {
        "utilization": 99,
        "memory_used": 883,
        "memory_used/peak": 883,
        "power/watts": 688.86,
    }


@pytest.mark.parametrize(
    "cell",
    [
        *("[N/A]", "N/A", "[Not Supported]", "[Unknown Error]", "[Insufficient Permissions]"),
        *("[GPU requires reset]", "Some new phrase", "", "nan", "inf", "-1", "1e9", "٣"),
    ],
)
def test_what_does_not_parse_is_missing(cell):
    assert values(f"{UUID}, {cell}, {cell}, 5\n") == {"power/watts": 5}
    assert rows.parse_processes([f"{UUID}, {cell}, 5\n".encode()]) == {}
    assert rows.parse_processes([f"{UUID}, 7, {cell}\n".encode()]) == {UUID: (Process(7),)}


@pytest.mark.parametrize(
    "line",
    [
        "uuid, utilization.gpu [%], memory.used [MiB], power.draw [W]\n",
        "Unable to determine the device handle for GPU0000:3B:00.0: Unknown Error\n",
        "WARNING: infoROM is corrupted at gpu 0000:00:04.0\n",
        "GPU 00000000:3B:00.0: Detected Critical Xid Error\n",
        "\n",
        f"{UUID}, 1, 2\n",
        f"{UUID}, 1, 2, 3, 4\n",
        f"{UUID}, 99, 883, 68",
    ],
)
def test_other_lines_are_no_rows(line):
    assert values(line) is None


def test_a_name_may_hold_commas_and_any_bytes():
    row = rows.parse_row(UUID.encode() + b", 3, A, B \xff\n", ("index", "name"))
    assert rows.gpu_of(row) == Gpu(3, UUID, "A, B \ufffd")


def test_a_process_on_several_mig_instances_is_one_process():
    lines = [f"{UUID}, 7, {mib}\n".encode() for mib in (100, "[N/A]", 20)]
    assert rows.parse_processes(lines) == {UUID: (Process(7, 120),)}


cell_texts = st.text() | st.integers().map(str) | st.floats().map(str) | st.just("0x4")
any_rows = st.lists(cell_texts, min_size=len(rows.VALUE_FIELDS), max_size=len(rows.VALUE_FIELDS))


@repeatable
@given(st.binary() | any_rows.map(lambda cells: f"{UUID}, {', '.join(cells)}\n".encode()))
def test_any_line_gives_finite_known_figures_or_none(line):
    for tag, value in (values(line, rows.VALUE_FIELDS) or {}).items():
        assert tag in METRICS
        assert 0 <= value < math.inf
    assert rows.parse_processes([line]).keys() <= {UUID}


@repeatable
@given(st.tuples(*[st.integers(0, 10**6)] * 3), st.data())
def test_a_row_cut_anywhere_is_never_misread(numbers, data):
    line = f"{UUID}, {', '.join(map(str, numbers))}\n"
    assert values(line)["power/watts"] == numbers[2]
    assert values(line[: data.draw(st.integers(0, len(line) - 1))]) is None


# Captures of other people's cards, from nvidia_gpu_exporter. They are not part of this project.


def captured_queries(option):
    """For each such call in each capture: its name, and its rows by the fields asked for."""
    for path in sorted(CAPTURES.glob("*.txt")):
        pattern = rf'(?m)^# (?:\$ )?nvidia-smi {option}="?([^ "]+).*\n(?:#+\n)?.+\n((?:.+\n)*)'
        for number, match in enumerate(re.finditer(pattern, path.read_text())):
            fields = match[1].replace("clocks_event_", "clocks_throttle_").split(",")
            found = [
                dict(zip(fields, line.split(", "), strict=True)) for line in match[2].splitlines()
            ]
            yield f"{path.stem}#{number}", found


def as_asked(cells, fields):
    """The row that the same driver would print for our query, less the fields that it lacks."""
    known = [field for field in fields if field in cells]
    return rows.parse_row(f"{', '.join(cells[f] for f in ['uuid', *known])}\n".encode(), known)


needs_captures = pytest.mark.skipif(not CAPTURES.is_dir(), reason="the captures are not here")


@needs_captures
def test_every_captured_gpu_row_gives_the_printed_figures():
    printed_as = {
        "utilization": "utilization.gpu",
        "utilization/memory": "utilization.memory",
        "memory_used": "memory.used",
        "memory/total_mib": "memory.total",
        "power/limit_watts": "enforced.power.limit",
        "temperature/celsius": "temperature.gpu",
        "temperature/memory_celsius": "temperature.memory",
        "fan/percent": "fan.speed",
        "clocks/sm_mhz": "clocks.current.sm",
        "clocks/memory_mhz": "clocks.current.memory",
        "pcie/lanes": "pcie.link.width.current",
        "ecc/uncorrected_errors": "ecc.errors.uncorrected.volatile.total",
    }
    queries = dict(captured_queries("--query-gpu"))
    assert len({name.split("#")[0] for name in queries}) == len(list(CAPTURES.glob("*.txt"))) == 5
    for name, (cells,) in queries.items():
        found = dict(rows.values_of(as_asked(cells, rows.VALUE_FIELDS)))
        power = {
            "power/watts": "power.draw.instant" if "power.draw.instant" in cells else "power.draw"
        }
        for tag, field in (printed_as | power).items():
            expected = None if "N/A" in cells[field] else float(cells[field].split()[0])
            assert found.get(tag) == expected, (name, tag)
        capped = cells["clocks_throttle_reasons.sw_power_cap"] == "Active"
        assert found["throttled/power_percent"] == 100 * capped, name
        gpu = rows.gpu_of(as_asked(cells, rows.IDENTITY_FIELDS))
        assert (gpu.index, gpu.name, gpu.driver) == (0, cells["name"], cells["driver_version"])
        assert gpu.mig == ("mig" in name) == ("utilization" not in found)


@needs_captures
def test_every_captured_process_list_gives_the_printed_processes():
    fields = rows.PROCESS_QUERY.partition("=")[2].split(",")
    queries = dict(captured_queries("--query-compute-apps"))
    assert len(queries) == 8
    for name, listed in queries.items():
        lines = [f"{', '.join(cells[f] for f in fields)}\n".encode() for cells in listed]
        found = {p.pid: p.memory_mib for some in rows.parse_processes(lines).values() for p in some}
        memory = {int(cells["pid"]): cells["used_gpu_memory"].split()[0] for cells in listed}
        assert found == {pid: float(m) if m.isdigit() else None for pid, m in memory.items()}, name

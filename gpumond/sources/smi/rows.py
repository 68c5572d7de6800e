"""Reading nvidia-smi's CSV. Whatever does not parse is missing."""

import re
from collections import defaultdict
from collections.abc import Sequence

from gpumond.model.samples import Gpu, Process
from gpumond.sources.aggregation import Values, memory_in_use, throttling
from gpumond.sources.source import memory_by_pid

# Limits come before what they bound.
_TAGS = {
    "enforced.power.limit": "power/limit_watts",
    "memory.total": "memory/total_mib",
    "memory.reserved": "memory/reserved_mib",
    "utilization.gpu": "utilization",
    "utilization.memory": "utilization/memory",
    "utilization.encoder": "utilization/encoder",
    "utilization.decoder": "utilization/decoder",
    "temperature.gpu": "temperature/celsius",
    "temperature.memory": "temperature/memory_celsius",
    "fan.speed": "fan/percent",
    "clocks.current.sm": "clocks/sm_mhz",
    "clocks.current.memory": "clocks/memory_mhz",
    "pcie.link.gen.current": "pcie/generation",
    "pcie.link.width.current": "pcie/lanes",
    "ecc.errors.corrected.volatile.total": "ecc/corrected_errors",
    "ecc.errors.uncorrected.volatile.total": "ecc/uncorrected_errors",
    "remapped_rows.correctable": "ecc/remapped_corrected",
    "remapped_rows.uncorrectable": "ecc/remapped_uncorrected",
    "remapped_rows.pending": "ecc/remap_pending",
    "remapped_rows.failure": "ecc/remap_failed",
}
_POWER = ("power.draw.instant", "power.draw")  # on newer GPUs the second trails by a second
_REMAPPED = ("remapped_rows.correctable", "remapped_rows.uncorrectable")
_REASONS = "clocks_throttle_reasons.active"  # the old name, which new drivers still take

VALUE_FIELDS = (*_TAGS, "memory.used", *_POWER, _REASONS)
MIG_MODE = "mig.mode.current"
IDENTITY_FIELDS = ("index", "count", "pci.bus_id", "driver_version", MIG_MODE, "name")
PROCESS_QUERY = "--query-compute-apps=gpu_uuid,pid,used_gpu_memory"  # /proc gives the names

_UUID = re.compile(r"GPU-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_NUMBER = re.compile(r"([0-9]{1,20}(?:\.[0-9]{1,20})?)(?: (?:%|MiB|W|MHz))?")
_BIT_MASK = re.compile(r"0x[0-9A-Fa-f]{1,16}")
_FLAGS = {"Yes": 1.0, "No": 0.0}

Row = dict[str, str]


def parse_row(line: bytes, fields: Sequence[str]) -> Row | None:
    """The cells of a row for `uuid` and then `fields`, or None for any other line.

    Cells go by position, because headers do not always repeat the names asked for.
    """
    if not line.endswith(b"\n"):
        return None  # cut short: "70" may be the start of "700"
    commas = len(fields) if fields[-1] == "name" else -1  # a name may hold commas
    cells = [cell.strip() for cell in line.decode(errors="replace").split(",", commas)]
    if len(cells) != len(fields) + 1 or not _UUID.fullmatch(cells[0]):
        return None
    return dict(zip(("uuid", *fields), cells, strict=True))


def values_of(row: Row) -> Values:
    numbers = {name: value for name, cell in row.items() if (value := number(cell)) is not None}
    if numbers.get("memory.total") == 0:  # the board shares the host's memory
        numbers = {name: v for name, v in numbers.items() if not name.startswith("memory.")}
    if numbers.get("temperature.memory") == 0:  # there is no such sensor
        del numbers["temperature.memory"]
    yield from ((tag, numbers[name]) for name, tag in _TAGS.items() if name in numbers)
    if "memory.used" in numbers:
        yield from memory_in_use(numbers["memory.used"])
    if watts := [numbers[name] for name in _POWER if name in numbers]:
        yield "power/watts", watts[0]
    if all(name in numbers for name in _REMAPPED):
        yield "ecc/remapped_rows", sum(numbers[name] for name in _REMAPPED)
    if _BIT_MASK.fullmatch(row.get(_REASONS, "")):
        yield from throttling(int(row[_REASONS], 16))


def gpu_of(row: Row) -> Gpu | None:
    index = number(row.get("index", ""))
    if index is None:
        return None
    name, bus, driver = (_text(row, key) for key in ("name", "pci.bus_id", "driver_version"))
    return Gpu(int(index), row["uuid"], name, bus, driver, bool(mig_mode(row)))


def mig_mode(row: Row) -> bool | None:
    return {"Enabled": True, "Disabled": False}.get(row.get(MIG_MODE, ""))


def gpu_count(row: Row) -> int:
    """How many GPUs the driver knows of, those that it cannot reach too."""
    return int(max(number(row.get("count", "")) or 0, (number(row["index"]) or 0) + 1))


def parse_processes(lines: Sequence[bytes]) -> dict[str, tuple[Process, ...]]:
    """The answer to PROCESS_QUERY, by GPU UUID."""
    listed = defaultdict(list)
    for row in filter(None, (parse_row(line, ("pid", "memory")) for line in lines)):
        if pid := int(number(row["pid"]) or 0):
            listed[row["uuid"]].append((pid, number(row["memory"])))
    return {
        uuid: tuple(Process(*process) for process in sorted(memory_by_pid(some).items()))
        for uuid, some in listed.items()
    }


def number(cell: str) -> float | None:
    match = _NUMBER.fullmatch(cell)
    return float(match[1]) if match else _FLAGS.get(cell)


def _text(row: Row, field: str) -> str | None:
    cell = row.get(field, "")
    return None if cell in ("", "N/A") or cell.startswith("[") else cell

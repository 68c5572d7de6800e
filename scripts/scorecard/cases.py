"""The runs of the scorecard, and what the report has to say of each."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from tests.standins.driver import GPU_IS_LOST, Driver

THERMAL_SLOWDOWN, POWER_CAP = 0x20, 0x4

Plant = Callable[[Driver], object]


@dataclass(frozen=True)
class Case:
    command: str  # a script of examples/, and its arguments
    kind: str | None  # of the top finding; None for a healthy run
    expected: dict[str, Any] = field(default_factory=dict)  # other fields of that finding
    saves_time: bool = False  # whether its cost is held against a run with --fixed
    needs_gpu: bool = False
    ranks: int = 1
    plant: Plant | None = None  # a fault for the stand-in driver, once the run is under way


def _hardware(kind: str | None, plant: Plant) -> Case:
    return Case("healthy.py --steps 1000000", kind, plant=plant)


def _late(where: str) -> Case:
    expected = {"rank": 2, "region": where}
    return Case(f"ranks.py --late {where}", "straggler", expected, saves_time=True, ranks=4)


def _leak(where: str) -> Case:
    expected = {"region": "metrics", "mib_per_step": 16}
    return Case(
        f"memory_leak.py --where {where}", "memory_leak", expected, needs_gpu=where == "gpu"
    )


def _add_neighbour(driver: Driver) -> None:
    driver.set_processes(0, (driver.cards[0].processes[0].pid, 900, 50), (1, 900, 50))


_ON_GPU = {"saves_time": True, "needs_gpu": True}

CASES = {
    "slow loader": Case("input_bound.py", "input_bound", saves_time=True),
    ".item()": Case("host_sync.py", "host_sync", {"region": "log"}, **_ON_GPU),
    "batch of 4": Case("launch_bound.py", "launch_bound", **_ON_GPU),
    "one thread": Case("low_sm_activity.py", "low_sm_activity", {"region": "scan"}, **_ON_GPU),
    "GPU leak": _leak("gpu"),
    "host leak": _leak("host"),
    "nearly full": Case("memory_pressure.py", "memory_pressure", needs_gpu=True),
    "out of memory": Case(
        "memory_pressure.py --how crash", "memory_pressure", {"region": "buffer"}, needs_gpu=True
    ),
    "slow save": Case("stall.py", "stall", {"region": "save"}, saves_time=True),
    "long GC": Case("stall.py --cause gc", "stall", saves_time=True),
    "late in data": _late("data"),
    "late in forward": _late("forward"),
    "heat": _hardware("throttled", lambda d: d.set(0, reasons=THERMAL_SLOWDOWN, sm_mhz=1200)),
    "neighbour": _hardware("shared_gpu", _add_neighbour),
    "Xid": _hardware("gpu_fault", lambda d: d.raise_xid(0, 48)),
    "ECC": _hardware("gpu_fault", lambda d: d.set(0, ecc_uncorrected=1)),
    "lost GPU": _hardware("gpu_fault", lambda d: d.fail(GPU_IS_LOST, gpu=0)),
    "idle memory": _hardware("idle_allocation", lambda d: d.set(0, utilization=0, used_mib=9000)),
    "power cap": _hardware(None, lambda d: d.set(0, reasons=POWER_CAP, sm_mhz=1500)),
    "CNN": Case("healthy.py", None),
    "hidden wait": Case("healthy.py --style hidden-wait", None, needs_gpu=True),
    "compiled": Case("healthy.py --style compiled", None),
    "accumulating": Case("healthy.py --style accumulating", None),
    "Hugging Face": Case("hugging_face.py", None),
    "DDP with eval": Case("ranks.py --late nowhere", None, ranks=4),
}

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
    line: str | None = None  # how the line that it has to name ends
    mended: str | None = None  # the flag or command without the fault, which its cost is held to
    needs_gpu: bool = False
    ranks: int = 1
    variables: dict[str, str] = field(default_factory=dict)
    plant: Plant | None = None  # a fault for the stand-in driver, once the run is under way


def _healthy(model: str, style: str = "plain") -> str:
    return f"healthy.py --model {model} --style {style}"


def _on_gpu(
    command: str, kind: str, cause: str | None, line: str | None, mended: str | None
) -> Case:
    return Case(command, kind, {"cause": cause}, line, mended, needs_gpu=True)


def _hardware(kind: str | None, plant: Plant) -> Case:
    return Case("healthy.py --steps 1000000", kind, plant=plant)


def _late(where: str, line: str) -> Case:
    expected = {"rank": 2, "region": where}
    return Case(f"ranks.py --late {where}", "straggler", expected, line, "--fixed", ranks=4)


def _leak(where: str) -> Case:
    command = f"memory_leak.py --where {where}"
    return Case(command, "memory_leak", {"mib_per_step": 16}, needs_gpu=where == "gpu")


def _add_neighbour(driver: Driver) -> None:
    driver.set_processes(0, (driver.cards[0].processes[0].pid, 900, 50), (1, 900, 50))


CNN, VIT, GPT = map(_healthy, ("cnn", "vit", "gpt"))
FIXED = "--fixed"

# fmt: off
CASES = {
    ".item() before data": _on_gpu("host_sync.py --read loss", "host_sync", "sync", "planted: loss", _healthy("cnn", "hidden-wait")),
    ".item() for each parameter": _on_gpu("host_sync.py --read gradients", "host_sync", "sync", "planted: gradients", GPT),
    "a check in each layer": _on_gpu("host_sync.py --read layers", "host_sync", "sync", "planted: layers", FIXED),
    "the Trainer's NaN filter": _on_gpu("hugging_face.py", "host_sync", "sync", ").train()", FIXED),
    "pageable batch": _on_gpu("copies.py --what batch", "host_sync", "pageable_copy", "planted: batch", FIXED),
    "weights to the CPU": _on_gpu("copies.py --what weights", "host_sync", "blocking_copy", "planted: weights", GPT),
    "empty_cache": _on_gpu("empty_cache.py", "host_sync", "empty_cache", "planted", VIT),
    "anomaly detection": _on_gpu("settings.py --what anomaly", "launch_bound", "anomaly_detection", "planted: anomaly", GPT),
    "launch blocking": Case(CNN, "launch_bound", {"cause": "launch_blocking"}, None, CNN, needs_gpu=True, variables={"CUDA_LAUNCH_BLOCKING": "1"}),
    "looping optimizer": _on_gpu("settings.py --what optimizer", "launch_bound", "unfused_optimizer", "optimizer.step()", FIXED),
    "fp32": _on_gpu("settings.py --what fp32", "slow_kernels", "fp32", None, None),
    "Python in each step": Case("host_work.py --when always", "launch_bound", line="planted", mended=FIXED),
    "Python in the last quarter": Case("host_work.py --when late", "slowdown", line="planted", mended=FIXED),
    "recompiling": Case("recompile.py", "stall", {"cause": "recompile"}),
    "too few workers": _on_gpu("input_bound.py --cause workers", "input_bound", "few_workers", "planted", CNN),
    "one core": Case("input_bound.py --cause cores --steps 60", "input_bound", {"cause": "cpu_limit"}, "planted"),
    "a busy core": Case("busy_core.py", "launch_bound", {"cause": "cpu_limit"}, mended=FIXED),
    "workers restart": _on_gpu("input_bound.py --cause restarts --steps 168", "input_bound", "worker_restart", "planted: restarts", FIXED),
    "batch of 4": _on_gpu("launch_bound.py", "launch_bound", None, None, FIXED),
    "one thread": _on_gpu("low_sm_activity.py", "low_sm_activity", None, None, CNN),
    "GPU leak": _leak("gpu"),
    "host leak": _leak("host"),
    "worker leak": _leak("worker"),
    "nearly full": Case("memory_pressure.py", "memory_pressure", needs_gpu=True),
    "out of memory": Case("memory_pressure.py --how crash", "memory_pressure", needs_gpu=True),
    "slow upload": Case("stall.py --cause upload", "stall", line="planted: upload", mended=CNN),
    "long GC": Case("stall.py --cause gc", "stall", line="planted: gc", mended=CNN),
    "slow save": Case("stall.py --cause save", "outside_steps", {"region": "save"}),
    "late in data": _late("data", "time.sleep(wait_s)"),
    "late in forward": _late("forward", "planted: forward"),
    "heat": _hardware("throttled", lambda d: d.set(0, reasons=THERMAL_SLOWDOWN, sm_mhz=1200)),
    "neighbour": _hardware("shared_gpu", _add_neighbour),
    "Xid": _hardware("gpu_fault", lambda d: d.raise_xid(0, 48)),
    "ECC": _hardware("gpu_fault", lambda d: d.set(0, ecc_uncorrected=1)),
    "lost GPU": _hardware("gpu_fault", lambda d: d.fail(GPU_IS_LOST, gpu=0)),
    "idle memory": _hardware("idle_allocation", lambda d: d.set(0, utilization=0, used_mib=9000)),
    "power cap": _hardware(None, lambda d: d.set(0, reasons=POWER_CAP, sm_mhz=1500)),
    "CNN": Case(CNN, None),
    "ViT": Case(VIT, None, needs_gpu=True),
    "GPT": Case(GPT, None),
    "ViT with .item()": Case(_healthy("vit", "item"), None),
    "LSTM": Case(_healthy("lstm"), None),
    "hidden wait": Case(_healthy("cnn", "hidden-wait"), None, needs_gpu=True),
    "varying lengths": Case(_healthy("gpt", "lengths"), None),
    "short evaluations": Case(_healthy("cnn", "evaluating"), None),
    "accumulating": Case(_healthy("vit", "accumulating"), None),
    "long compile": Case(_healthy("cnn", "compiled") + " --steps 6000", None),
    "Hugging Face": Case("hugging_face.py --fixed", None),
    "DDP with eval": Case("ranks.py --late nowhere", None, ranks=2),
}
# fmt: on

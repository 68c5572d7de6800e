"""Records a trace of each case, and its step time without the profiler. It needs a GPU.

    python scripts/kernel_cases/record.py DIR [MODEL-FAULT-MODE]...

With no case named it records all, in processes that take turns on the GPU.
"""

import contextlib
import fcntl
import gc
import json
import subprocess
import sys
import time
from pathlib import Path

import torch
from models import FAULTS, MODELS
from torch.nn import functional

from gpumond.client.probes.capture.line_marks import LineMarks

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
GRAPHED = ["gpt", "vit", "mlp", "resnet", "segmenter", "resnext50"]
COMPILED = {"gpt": ["compile"], "mlp": ["compile", "overhead"], "resnet": ["compile", "overhead"]}
TIMED_STEPS, TRACED_STEPS = 8, 2


def training_step(name, fault, mode):
    is_compiled = mode in ("compile", "overhead")
    with torch.device(DEVICE):
        model = MODELS[name](fault, depth=2 if is_compiled else 4)
        inputs, labels = model.batch(6 if is_compiled else 8)
    if inputs.dim() == 4 and fault != "memory_layout":
        model = model.to(memory_format=torch.channels_last)
        inputs = inputs.contiguous(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True, capturable=mode == "graph")
    if is_compiled:
        model = torch.compile(model, mode="reduce-overhead" if mode == "overhead" else None)

    is_half = fault not in ("fp32", "tf32")  # convolutions use TF32 by default

    def step():
        optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16, enabled=is_half, cache_enabled=False):
            outputs = model(inputs)  # compiled
            loss = functional.cross_entropy(outputs, labels)
        loss.backward()
        optimizer.step()

    return as_graph(step) if mode == "graph" else step


def as_graph(step):
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        step()
        torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()

    def replay(keep=step):
        graph.replay()  # graph

    return replay


def run(step, count):
    """The time of a step, in ms."""
    began = time.perf_counter()
    for _ in range(count):
        step()
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return 1e3 * (time.perf_counter() - began) / count


def profiled(step):
    """The GPU is waited for at both ends, so that the trace holds whole steps and no more."""
    schedule = torch.profiler.schedule(wait=0, warmup=1, active=TRACED_STEPS, repeat=1)
    marks = LineMarks()
    with torch.profiler.profile(schedule=schedule, record_shapes=True, with_stack=True) as profiler:
        run(step, 1)
        profiler.step()
        marks.start()
        for _ in range(TRACED_STEPS - 1):
            step()
            profiler.step()
        run(step, 1)
        marks.stop()
    return profiler


@contextlib.contextmanager
def turn(directory, kind):
    with open(directory / "lock", "w") as file:
        fcntl.flock(file, kind)
        yield
        gc.collect()
        torch.cuda.empty_cache()


def record(directory, case):
    with turn(directory, fcntl.LOCK_SH):
        step = training_step(*case.split("-"))
        run(step, 3)
    with turn(directory, fcntl.LOCK_EX):
        run(step, 2)
        step_ms = run(step, TIMED_STEPS)
        profiler = profiled(step)
        del step
    profiler.export_chrome_trace(str(directory / f"{case}.json.gz"))
    (directory / f"{case}.step").write_text(json.dumps({"step_ms": step_ms}))
    print(f"{case}: {step_ms:.2f} ms", flush=True)


def record_all(directory):
    groups = []
    for name, faults in FAULTS.items():
        variants = [f"{name}-{fault}" for fault in ["mended", *faults]]
        modes = ["eager", "graph"] if name in GRAPHED else ["eager"]
        groups.append([f"{each}-{mode}" for mode in modes for each in variants])
        groups += [[f"{each}-{mode}"] for mode in COMPILED.get(name, []) for each in variants]
    children = [subprocess.Popen([sys.executable, __file__, directory, *cases]) for cases in groups]
    return max(child.wait() for child in children)


if __name__ == "__main__":
    out = Path(sys.argv[1])
    out.mkdir(parents=True, exist_ok=True)
    if not sys.argv[2:]:
        sys.exit(record_all(out))
    for each in sys.argv[2:]:
        record(out, each)

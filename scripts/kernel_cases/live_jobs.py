"""The jobs that live.py runs: python live_jobs.py DIR CASE."""

import contextlib
import fcntl
import itertools
import select
import statistics
import sys
import time
from pathlib import Path

import torch
from record import DEVICE, as_graph, run, training_step, turn
from torch import nn


def small_step(*, with_ddp=False):
    """It is bound by launching its kernels."""
    layers = [layer for _ in range(4) for layer in (nn.Linear(64, 64), nn.ReLU())]
    model, inputs = nn.Sequential(*layers).to(DEVICE), torch.randn(32, 64, device=DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
    if with_ddp:  # NCCL's threads call CUDA too, while the profiler is torn down
        store = torch.distributed.HashStore()
        torch.distributed.init_process_group(store=store, rank=0, world_size=1)
        model = nn.parallel.DistributedDataParallel(model)

    def step():
        optimizer.zero_grad()
        model(inputs).sum().backward()
        optimizer.step()

    return step


def run_for(step, seconds):
    ends = time.monotonic() + seconds
    while time.monotonic() < ends:
        step()


def kernel_fault(directory, case):
    is_compiled = case.endswith(("compile", "overhead"))  # which takes long, and little of the GPU
    with contextlib.nullcontext() if is_compiled else turn(directory, fcntl.LOCK_SH):
        step = training_step(*case.split("-"))
        run(step, 1)
    with turn(directory, fcntl.LOCK_EX):
        run(step, 60)


def leak(directory, case):
    step, kept, logits = small_step(), [], torch.zeros(2**16, device=DEVICE)

    def leaking_step():
        nonlocal logits
        step()
        logits = logits + 1
        kept.append(logits.softmax(0))  # leak
        time.sleep(0.01)

    run_for(leaking_step, 8)


def full(directory, case):
    """With the card to itself, and a tenth of it in activations."""
    weight = torch.ones((), device=DEVICE, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0)
    with turn(directory, fcntl.LOCK_EX):
        free, total = torch.cuda.mem_get_info()
        ballast = torch.empty(free - total // 8, dtype=torch.uint8, device=DEVICE)
        inputs = ballast[: total // 64 // 4 * 4].view(torch.float32).zero_()
        for _ in range(150):
            loss = sum((inputs + weight).exp_().sum() for _ in range(4))  # full
            loss.backward()
            optimizer.step()
        del ballast, inputs, loss


def twenty(directory, case):
    from gpumond.client import timer

    step = small_step(with_ddp=case.endswith("ddp"))
    step()
    if case.endswith("graph"):
        step = as_graph(step)
    run(step, 500)
    for _ in range(19):
        timer.capture()
        run(step, 10)
    timer.capture()
    run(step, 6)
    with torch.profiler.profile() as own:
        run(step, 3)
    print(sum(e.device_type.name == "CUDA" and is_kernel(e) for e in own.events()))
    run(step, 500)


def is_kernel(event):
    return not (event.is_user_annotation or event.name.startswith(("Memset", "Memcpy")))


def asked(directory, case):
    step = small_step()
    run_for(step, 2)
    print("running", flush=True)
    while not select.select([sys.stdin], [], [], 0)[0]:
        run(step, 10)
        time.sleep(0.1)  # the other cases have the GPU too


def pace(directory, case):
    """For each line that it reads, it prints the time of a step."""
    from gpumond.client import Timer

    step = small_step()
    with Timer(logdir=directory / case) as timer:
        for word in sys.stdin:
            if word.strip() == "capture":
                timer.capture()
            times = [time.perf_counter()]
            for _ in timer.steps(range(60)):
                step()
                times.append(time.perf_counter())
            steps_s = (later - earlier for earlier, later in itertools.pairwise(times))
            print(1e3 * statistics.median(steps_s), flush=True)


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (leak, full, twenty, asked, pace)}
    out, job = Path(sys.argv[1]), jobs.get(sys.argv[2].split("-")[0], kernel_fault)
    with turn(out, fcntl.LOCK_SH) if job in (leak, twenty, asked) else contextlib.nullcontext():
        job(out, sys.argv[2])

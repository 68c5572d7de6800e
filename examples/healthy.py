"""Healthy training: plain, behind a loader whose wait is hidden, compiled, or accumulating."""

import torch
from workload import cnn, loader, loss_of, options, sgd

from gpumond.client import timer

args = options(style=("plain", "hidden-wait", "compiled", "accumulating"))
torch.backends.cudnn.benchmark = True  # a long first step, which tries out large workspaces
model, data = cnn()
optimizer = sgd(model)
if args.style == "compiled":
    model = torch.compile(model)
accumulate = 4 if args.style == "accumulating" else 1
batches = loader(data, args.steps, wait_s=0.01 if args.style == "hidden-wait" else 0)

for number, batch in enumerate(timer.steps(batches, accumulate=accumulate), 1):
    with timer("forward"):
        loss = loss_of(model, batch) / accumulate
    with timer("backward"):
        loss.backward()
    if number % accumulate == 0:
        with timer("optimizer"):
            optimizer.step()
            optimizer.zero_grad()
    timer.count(samples=len(batch[0]))

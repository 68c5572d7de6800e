"""A kernel of one thread, which keeps the GPU 100% utilized and nearly idle."""

import torch
from workload import DEVICE, cnn, loader, options, sgd, train_step

from gpumond.client import timer

args = options(steps=40)
model, data = cnn()
optimizer = sgd(model)

for batch in timer.steps(loader(data, args.steps)):
    train_step(model, optimizer, batch)
    if DEVICE == "cuda" and not args.fixed:
        with timer("scan"):
            torch.cuda._sleep(500_000_000)  # clock cycles

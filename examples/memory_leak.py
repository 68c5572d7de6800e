"""Keeping 16 MiB of every step, on the GPU or on the host."""

import torch
from workload import DEVICE, cnn, loader, options, sgd, train_step

from gpumond.client import timer

args = options(steps=200, where=("gpu", "host"))
model, data = cnn()
optimizer, history = sgd(model), []

for batch in timer.steps(loader(data, args.steps)):
    train_step(model, optimizer, batch)
    with timer("metrics"):
        scores = torch.ones(4 << 20, device=DEVICE if args.where == "gpu" else "cpu")
        history.append(scores.sum() if args.fixed else scores)

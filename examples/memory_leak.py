"""Keeping 16 MiB of every step: on the GPU, on the host, or in a loader's worker."""

import torch
from models import DEVICE, cnn
from torch.utils.data import DataLoader
from workload import adamw, options, train_step

args = options(steps=120, where=("gpu", "host", "worker"))
model, data = cnn()
optimizer, history = adamw(model), []


def keep(device: object = "cpu") -> int:
    scores = torch.ones(4 << 20, device=device)
    history.append(scores.sum() if args.fixed else scores)
    return 0


steps = range(min(args.steps, 300))
in_worker = DataLoader(steps, num_workers=1, collate_fn=lambda _: keep())
for _ in in_worker if args.where == "worker" else steps:
    train_step(model, optimizer, data)
    if args.where != "worker":
        keep(DEVICE if args.where == "gpu" else "cpu")

"""A kernel of one thread, which keeps the GPU 100% utilized and nearly idle."""

import torch
from models import DEVICE, cnn
from workload import adamw, loader, options, train_step

args = options(steps=20)
model, data = cnn()
optimizer = adamw(model)

for batch in loader(data, args.steps):
    train_step(model, optimizer, batch)
    if DEVICE == "cuda" and not args.fixed:
        torch.cuda._sleep(400_000_000)  # clock cycles

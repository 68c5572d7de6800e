"""Giving the allocator's cache back in every step."""

import torch
from models import vit
from workload import adamw, loader, options, train_step

args = options(90)
model, data = vit()
optimizer = adamw(model)

for batch in loader(data, args.steps):
    train_step(model, optimizer, batch)
    if not args.fixed:
        torch.cuda.empty_cache()  # planted

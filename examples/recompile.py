"""A model that is compiled for fixed shapes, and meets a new length every few steps."""

import torch
from models import gpt
from workload import adamw, loader, options, train_step

args = options()
model, data = gpt(batch_size=64, depth=1)
optimizer = adamw(model)
model = torch.compile(model, dynamic=args.fixed, backend="aot_eager")

for number, (tokens, targets) in enumerate(loader(data, args.steps)):
    length = tokens.shape[1] - 8 * (7 * number // args.steps)
    train_step(model, optimizer, (tokens[:, :length], targets[:, :length]))

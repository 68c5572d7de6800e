"""Healthy training, in ways that a careless rule would take for faults."""

import random

import models
import torch
from workload import adamw, loader, loss_of, options

STYLES = "plain", "item", "hidden-wait", "lengths", "evaluating", "accumulating", "compiled"

args = options(96, model=("cnn", "vit", "gpt", "lstm"), style=STYLES)
model, data = getattr(models, args.model)()
optimizer = adamw(model)
if args.style == "compiled":
    model = torch.compile(model)
accumulate = 4 if args.style == "accumulating" else 1
batches = loader(data, max(args.steps // 3, 1), 0.01 if args.style == "hidden-wait" else 0)

for _ in range(3):
    model.train()
    for number, batch in enumerate(batches, 1):
        if args.style == "lengths":
            length = batch[0].shape[1] * random.randint(8, 16) // 16
            batch = batch[0][:, :length], batch[1][:, :length]
        loss = loss_of(model, batch) / accumulate
        loss.backward()
        if number % accumulate == 0:
            optimizer.step()
            optimizer.zero_grad()
        if args.style == "item":
            last_loss = loss.item()
    if args.style == "evaluating":
        model.eval()
        with torch.no_grad():
            print(sum(loss_of(model, batch) for batch in loader(data, 8)).item())

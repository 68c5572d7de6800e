"""A pause in every twentieth step: an upload, a collection of five million objects, or a save."""

import gc
import io
import time

import torch
from models import cnn
from workload import adamw, loader, options, train_step


class SlowDisk(io.BytesIO):
    def flush(self) -> None:
        time.sleep(0.8)


args = options(steps=100, cause=("upload", "gc", "save"))
model, data = cnn()
optimizer = adamw(model)
index = [[number] for number in range(5_000_000 if args.cause == "gc" else 0)]

for number, batch in enumerate(loader(data, args.steps), 1):
    train_step(model, optimizer, batch)
    if number % 20 or args.fixed:
        continue
    if args.cause == "upload":
        time.sleep(0.6)  # planted: upload
    elif args.cause == "gc":
        gc.collect()  # planted: gc
    else:
        torch.save(optimizer.param_groups[0]["lr"], SlowDisk())

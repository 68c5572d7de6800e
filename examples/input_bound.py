"""A loader that falls behind: too few workers, too few cores, or workers that restart."""

import os
import time

from models import cnn
from torch.utils.data import DataLoader, Dataset
from workload import adamw, options, train_step

args = options(56, cause=("workers", "cores", "restarts"))
fault = None if args.fixed else args.cause


class Decoded(Dataset):
    def __len__(self) -> int:
        return min(14, args.steps) if args.cause == "restarts" else args.steps

    def __getitem__(self, index: int) -> int:
        until = time.process_time() + (0.002 if args.cause == "restarts" else 0.1)
        return sum(1 for _ in iter(lambda: time.process_time() < until, False))  # planted


if fault == "cores":
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:1])
model, data = cnn()
optimizer = adamw(model)
workers = {"workers": 1, "restarts": 14}.get(args.cause, 4)
workers = 4 if args.fixed and args.cause == "workers" else workers
batches = DataLoader(Decoded(), num_workers=workers, persistent_workers=fault != "restarts")

for _ in range(args.steps // len(batches)):
    for _ in batches:  # planted: restarts
        train_step(model, optimizer, data)

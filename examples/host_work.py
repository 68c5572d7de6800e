"""Python that the GPU waits for: in every step, or only in the last quarter of the run."""

import time

from models import lstm, vit
from workload import adamw, loader, options, train_step

args = options(160, when=("always", "late"))
model, data = lstm() if args.when == "always" else vit()
optimizer = adamw(model)


def smoothed(loss: float, length_s: float) -> float:
    until = time.perf_counter() + length_s
    return sum(loss for _ in iter(lambda: time.perf_counter() < until, False))  # planted


for number, batch in enumerate(loader(data, args.steps)):
    loss = train_step(model, optimizer, batch).item()
    if not args.fixed and (args.when == "always" or number >= 0.75 * args.steps):
        smoothed(loss, 0.012 if args.when == "always" else 0.03)

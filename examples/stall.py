"""A pause in every twentieth step: a slow save, or a collection of five million objects."""

import gc
import time

from workload import cnn, loader, options, sgd, train_step

from gpumond.client import timer

args = options(steps=200, cause=("save", "gc"))
model, data = cnn()
optimizer = sgd(model)
index = [[number] for number in range(5_000_000 if args.cause == "gc" else 0)]

for number, batch in enumerate(timer.steps(loader(data, args.steps)), 1):
    train_step(model, optimizer, batch)
    if number % 20 == 0 and not args.fixed:
        with timer(args.cause):
            gc.collect() if args.cause == "gc" else time.sleep(0.6)

"""A process in the background that shares the loop's only core."""

import multiprocessing
import os
import zlib

from models import cnn
from workload import adamw, loader, options, train_step

args = options(200)


def compress_logs() -> None:
    while True:
        zlib.compress(os.urandom(1 << 20))


os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:1])
if not args.fixed:
    multiprocessing.get_context("fork").Process(target=compress_logs, daemon=True).start()
model, data = cnn(batch_size=4)
optimizer = adamw(model)

for batch in loader(data, args.steps):
    train_step(model, optimizer, batch)

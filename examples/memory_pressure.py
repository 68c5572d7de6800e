"""A buffer that leaves the card nearly full, or an allocation that it cannot hold."""

import torch
from workload import DEVICE, cnn, loader, options, sgd, train_step

from gpumond.client import timer

args = options(steps=60, how=("tight", "crash"))
model, data = cnn()
optimizer = sgd(model)

for number, batch in enumerate(timer.steps(loader(data, args.steps))):
    train_step(model, optimizer, batch)
    if DEVICE == "cuda" and number == 20 and not args.fixed:
        free, total = torch.cuda.mem_get_info()
        with timer("buffer"):
            size = free - total // 50 if args.how == "tight" else 2 * total
            buffer = torch.empty(size, dtype=torch.uint8, device=DEVICE)

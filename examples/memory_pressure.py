"""A buffer that leaves the card nearly full, or an allocation that it cannot hold."""

import torch
from models import DEVICE, cnn
from workload import adamw, loader, options, train_step

args = options(steps=60, how=("tight", "crash"))
model, data = cnn()
optimizer = adamw(model)

for number, batch in enumerate(loader(data, args.steps)):
    train_step(model, optimizer, batch)
    if DEVICE == "cuda" and number == 20 and not args.fixed:
        free, total = torch.cuda.mem_get_info()
        size = free - total // 50 if args.how == "tight" else 2 * total
        buffer = torch.empty(size, dtype=torch.uint8, device=DEVICE)

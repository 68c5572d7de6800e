"""Copies that hold the GPU up: the batch from pageable memory, or the weights to the host."""

from models import DEVICE, gpt, vit
from workload import adamw, loader, options, train_step

args = options(80, what=("batch", "weights"))
model, (inputs, targets) = vit() if args.what == "batch" else gpt()
optimizer = adamw(model)
if args.what == "batch":
    inputs = inputs.cpu().pin_memory() if args.fixed and DEVICE == "cuda" else inputs.cpu()

for x, y in loader((inputs, targets), args.steps if args.what == "batch" else args.steps // 2):
    x = x.to(DEVICE, non_blocking=args.fixed)  # planted: batch
    train_step(model, optimizer, (x, y))
    if args.what == "weights" and not args.fixed:
        best = {name: value.cpu() for name, value in model.state_dict().items()}  # planted: weights

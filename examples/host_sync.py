"""Reading the loss in every step, which exposes a short wait for data."""

from workload import cnn, loader, options, sgd, train_step

from gpumond.client import timer

args = options()
model, data = cnn()
optimizer, total = sgd(model), 0.0

for batch in timer.steps(loader(data, args.steps, wait_s=0.012)):
    loss = train_step(model, optimizer, batch)
    with timer("log"):
        total += loss if args.fixed else loss.item()

print(f"mean loss {total / args.steps:.3f}")

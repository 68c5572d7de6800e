"""A loader that takes longer over a batch than the GPU does."""

from workload import cnn, loader, options, sgd, train_step

from gpumond.client import timer

args = options()
model, data = cnn()
optimizer = sgd(model)

for batch in timer.steps(loader(data, args.steps, wait_s=0 if args.fixed else 0.08)):
    train_step(model, optimizer, batch)

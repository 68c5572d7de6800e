"""A batch so small that launching kernels outlasts running them. The fix is a CUDA graph."""

import torch
from workload import cnn, loader, loss_of, options, sgd, train_step

from gpumond.client import timer

args = options(steps=500)
model, data = cnn(batch_size=4)
optimizer = sgd(model)


def captured() -> torch.cuda.CUDAGraph:
    def step() -> None:
        optimizer.zero_grad()
        loss_of(model, data).backward()
        optimizer.step()

    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    with torch.cuda.graph(graph):
        step()
    return graph


graph = captured() if args.fixed else None
for batch in timer.steps(loader(data, args.steps)):
    if graph:
        graph.replay()
    else:
        train_step(model, optimizer, batch)

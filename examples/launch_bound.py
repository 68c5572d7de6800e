"""A batch so small that launching kernels outlasts running them. The fix is a CUDA graph."""

import torch
from models import cnn
from workload import loader, loss_of, options, train_step

args = options(steps=200)
model, data = cnn(batch_size=4)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)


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
for batch in loader(data, 3 * args.steps if graph else args.steps):
    if graph:
        graph.replay()
    else:
        train_step(model, optimizer, batch)

"""What the examples share: a model with a batch for it, a loader, and one timed training step.

With CUDA the model is ResNet-50, from torchvision. Without, it is a small stand-in for it.
"""

import argparse
import sys
import time
from collections.abc import Iterator

import torch
from torch import nn

from gpumond.client import timer

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

Batch = tuple[torch.Tensor, torch.Tensor]


def options(steps: int = 150, **choices: tuple[str, ...]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=sys.modules["__main__"].__doc__)
    parser.add_argument("--steps", type=int, default=steps)
    parser.add_argument("--fixed", action="store_true", help="run without the planted cause")
    for name, values in choices.items():
        parser.add_argument(f"--{name}", choices=values, default=values[0])
    return parser.parse_args()


def cnn(batch_size: int = 256) -> tuple[nn.Module, Batch]:
    if DEVICE == "cuda":
        from torchvision.models import resnet50

        model, side = resnet50(), 224
    else:
        torch.set_num_threads(1)
        stem = nn.Conv2d(3, 16, 3, stride=2), nn.ReLU(), nn.Flatten()
        body = (nn.Sequential(nn.Linear(256, 256), nn.ReLU()) for _ in range(8))
        model, side = nn.Sequential(*stem, *body, nn.Linear(256, 1000)), 9
    images = torch.randn(batch_size, 3, side, side, device=DEVICE)
    labels = torch.randint(1000, (batch_size,), device=DEVICE)
    layout = {"memory_format": torch.channels_last}
    return model.to(DEVICE, **layout), (images.to(**layout), labels)


def sgd(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)


def loader(batch: Batch, count: int, wait_s: float = 0.0) -> Iterator[Batch]:
    for _ in range(count):
        if wait_s:
            time.sleep(wait_s)
        yield batch


def loss_of(model: nn.Module, batch: Batch) -> torch.Tensor:
    with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda", cache_enabled=False):
        return nn.functional.cross_entropy(model(batch[0]), batch[1])


def train_step(model: nn.Module, optimizer: torch.optim.Optimizer, batch: Batch) -> torch.Tensor:
    with timer("forward"):
        loss = loss_of(model, batch)
    with timer("backward"):
        loss.backward()
    with timer("optimizer"):
        optimizer.step()
        optimizer.zero_grad()
    timer.count(samples=len(batch[0]))
    return loss.detach()

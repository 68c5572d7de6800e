"""What the examples share: their flags, a loader and a training step. None knows of gpumond.

A line that ends in "# planted" is the one that the report should name.
"""

import argparse
import sys
import time

import torch
from models import DEVICE, Batch
from torch import nn
from torch.utils.data import DataLoader

if DEVICE == "cpu":
    torch.set_num_threads(1)


def options(steps: int = 90, **choices: tuple[str, ...]) -> argparse.Namespace:
    """The CPU's models are small, so they take more steps."""
    parser = argparse.ArgumentParser(description=sys.modules["__main__"].__doc__)
    parser.add_argument("--steps", type=int, default=steps if DEVICE == "cuda" else 3 * steps)
    parser.add_argument("--fixed", action="store_true", help="run without the planted cause")
    for name, values in choices.items():
        parser.add_argument(f"--{name}", choices=values, default=values[0])
    return parser.parse_args()


def adamw(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=1e-5, fused=DEVICE == "cuda")


def loader(batch: Batch, count: int, wait_s: float = 0.0) -> DataLoader:
    def collate(_: object) -> Batch:
        if wait_s:
            time.sleep(wait_s)
        return batch

    return DataLoader(range(count * len(batch[0])), len(batch[0]), collate_fn=collate)


def loss_of(model: nn.Module, batch: Batch, *, bf16: bool = True) -> torch.Tensor:
    with torch.autocast(DEVICE, torch.bfloat16, bf16 and DEVICE == "cuda", cache_enabled=False):
        return nn.functional.cross_entropy(model(batch[0]).flatten(0, -2), batch[1].flatten())


def train_step(
    model: nn.Module, optimizer: torch.optim.Optimizer, batch: Batch, *, bf16: bool = True
) -> torch.Tensor:
    loss = loss_of(model, batch, bf16=bf16)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()

"""The demo's workload: a small network whose data loader turns slow halfway through.

It has no line of ours, and is timed as under `gpumond run`. It runs as a process of its own, so
that the monitor never imports torch.
"""

import time
from collections.abc import Iterator

import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

_SLOW_LOADER_S = 0.03


class Batches(IterableDataset[torch.Tensor]):
    def __init__(self, device: str, shape: tuple[int, int], length_s: float) -> None:
        self._device, self._shape, self._length_s = device, shape, length_s

    def __iter__(self) -> Iterator[torch.Tensor]:
        began_s = time.monotonic()
        while (elapsed_s := time.monotonic() - began_s) < self._length_s:
            if elapsed_s > self._length_s / 2:
                time.sleep(_SLOW_LOADER_S)
            yield torch.randn(self._shape, device=self._device)


def train(device: str, batch_size: int, width: int, length_s: float) -> None:
    blocks = (nn.Sequential(nn.Linear(width, width), nn.GELU()) for _ in range(6))
    model = nn.Sequential(*blocks).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    for batch in DataLoader(Batches(device, (batch_size, width), length_s), batch_size=None):
        loss = nn.functional.mse_loss(model(batch), batch)
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    if torch.cuda.is_available():
        torch.set_float32_matmul_precision("high")
        train("cuda", batch_size=16384, width=2048, length_s=20.0)
    else:
        print("This torch has no CUDA, so it trains on the CPU.")
        train("cpu", batch_size=64, width=128, length_s=3.0)

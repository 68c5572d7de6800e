"""The GPU work that the monitors are judged on. Each load keeps its own record of the truth."""

import itertools
import time
from dataclasses import dataclass, field

import torch

SPIKE_S = 0.8
# Seconds busy, of a period that shares no beat with the intervals.
PATTERNS = ((1.5, 5.3), (0.7, 2.3), (0.7, 2.3), (0.7, 2.3))


@dataclass
class Truth:
    busy: list[tuple[float, float]] = field(default_factory=list)
    spikes: list[tuple[float, float, int]] = field(default_factory=list)  # start, end, MiB

    def utilization(self, start: float, end: float) -> float:
        overlap = sum(max(min(stop, end) - max(begin, start), 0) for begin, stop in self.busy)
        return 100 * overlap / (end - start)


class Bursts:
    """Matrix products in bursts. The longest pause of each round holds a spike of memory."""

    def __init__(self) -> None:
        self._matrix = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
        self._product = torch.empty_like(self._matrix)
        self._work(0.1)

    def run(self, length_s: float) -> Truth:
        truth, end = Truth(), time.time() + length_s
        for busy_s, period_s in itertools.cycle(PATTERNS):
            began = time.time()
            if began + period_s > end:
                break
            self._work(busy_s)
            truth.busy.append((began, time.time()))
            if period_s - busy_s > 2:
                truth.spikes.append(_spike(4096 + 1024 * (len(truth.spikes) % 8)))
            time.sleep(max(began + period_s - time.time(), 0))
        time.sleep(max(end - time.time(), 0))
        return truth

    def _work(self, length_s: float) -> None:
        end = time.time() + length_s
        while time.time() < end:
            for _ in range(8):
                torch.mm(self._matrix, self._matrix, out=self._product)
            torch.cuda.synchronize()


def _spike(size_mib: int) -> tuple[float, float, int]:
    block = torch.empty(size_mib << 20, dtype=torch.uint8, device="cuda")
    began = time.time()
    time.sleep(SPIKE_S)
    del block
    torch.cuda.empty_cache()
    return began, time.time(), size_mib


class LaunchBoundTraining:
    """So small a model that the loop's speed is that of launching kernels."""

    def __init__(self) -> None:
        self._model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(16))).cuda()
        self._optimizer = torch.optim.SGD(self._model.parameters(), lr=1e-4)
        self._batch = torch.randn(8, 64, device="cuda")
        self.step_s(1.0)

    def step_s(self, length_s: float) -> float:
        """The mean time of a step."""
        began, steps = time.perf_counter(), 0
        while time.perf_counter() - began < length_s:
            self._model(self._batch).square().mean().backward()
            self._optimizer.step()
            self._optimizer.zero_grad()
            steps += 1
        torch.cuda.synchronize()
        return (time.perf_counter() - began) / steps

"""Times regions of a PyTorch program with CUDA events. docs/client.md is the manual."""

from gpumond.client.auto import instrument
from gpumond.client.profile.benchmark import benchmark, print_benchmarks
from gpumond.client.profile.modules import profile_modules
from gpumond.client.profile.operators import profile_ops
from gpumond.client.timer import Timer, timer

__all__ = [
    "Timer",
    "benchmark",
    "instrument",
    "print_benchmarks",
    "profile_modules",
    "profile_ops",
    "timer",
]

"""Times regions of a PyTorch program with CUDA events. docs/client.md is the manual."""

from gpumond.client.benchmarking import benchmark, print_benchmarks
from gpumond.client.module_profile import profile_modules
from gpumond.client.op_profile import profile_ops
from gpumond.client.timer import Timer, timer

__all__ = ["Timer", "benchmark", "print_benchmarks", "profile_modules", "profile_ops", "timer"]

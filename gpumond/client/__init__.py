"""Times regions of a PyTorch program with CUDA events. docs/client.md is the manual."""

from gpumond.client.timer import Timer, timer

__all__ = ["Timer", "timer"]

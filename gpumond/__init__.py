"""An NVIDIA GPU monitor and a PyTorch region timer that write TensorBoard logs."""

from gpumond.model.version import __version__

__all__ = ["__version__"]

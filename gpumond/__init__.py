"""An NVIDIA GPU monitor and a PyTorch region timer that write TensorBoard logs."""

from typing import TYPE_CHECKING, Any

from gpumond.model.errors import GpumondError
from gpumond.model.version import __version__

if TYPE_CHECKING:
    from gpumond.daemon.monitor import GPUMonitor

__all__ = ["GPUMonitor", "GpumondError", "__version__"]


def __getattr__(name: str) -> Any:
    """Keeps the daemon out of programs that import only the client."""
    if name == "GPUMonitor":
        from gpumond.daemon.monitor import GPUMonitor

        return GPUMonitor
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

"""An NVIDIA GPU monitor and a PyTorch region timer that write TensorBoard logs."""

from typing import TYPE_CHECKING, Any

from gpumond.model.errors import GpumondError
from gpumond.model.version import __version__

if TYPE_CHECKING:
    from gpumond.daemon.monitor import GPUMonitor
    from gpumond.report.diagnosis import diagnose

__all__ = ["GPUMonitor", "GpumondError", "__version__", "diagnose"]


def __getattr__(name: str) -> Any:
    """Keeps the daemon and the report out of programs that import only the client."""
    if name == "GPUMonitor":
        from gpumond.daemon.monitor import GPUMonitor

        return GPUMonitor
    if name == "diagnose":
        from gpumond.report.diagnosis import diagnose

        return diagnose
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

"""CUDA as the client calls it."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from gpumond.client.cuda.driver import Driver, load_library
from gpumond.client.cuda.torch_calls import loaded_torch, private_call


class CudaApi:
    """torch's CUDA calls and the driver's. The private ones skip wrappers that cost more."""

    def __init__(self, torch: Any, library: Any) -> None:
        cuda, private = torch.cuda, functools.partial(private_call, torch)
        self.torch_cuda = cuda
        self.driver = Driver(library)
        self.current_device: Callable[[], int] = private("_cuda_getDevice", cuda.current_device)
        if cuda.device_count() == 1:
            self.current_device = lambda: 0
        self.stream_handle: Callable[[int], int] = private(
            "_cuda_getCurrentRawStream", lambda index: cuda.current_stream(index).cuda_stream
        )
        self.has_context: Callable[[int], bool] = private(
            "_cuda_hasPrimaryContext", lambda index: cuda.memory_reserved(index) > 0
        )
        self.memory_stats: Callable[[int], dict[str, Any]] = private(
            "_cuda_memoryStats", cuda.memory_stats_as_nested_dict
        )
        self.new_event: Callable[[], Any] = functools.partial(
            private("_CudaEventBase", cuda.Event), enable_timing=True
        )
        self._idle_streams: dict[int, Any] = {}

    def idle_stream(self, index: int) -> Any:
        """A stream of our own on this device, which all timers share. None without the driver."""
        if index not in self._idle_streams and (handle := self.driver.new_stream(index)):
            self._idle_streams[index] = self.torch_cuda.ExternalStream(handle, device=index)
        return self._idle_streams.get(index)


def find_cuda() -> CudaApi | None:
    """None until the program has initialised CUDA, and in a forked child, where it is unusable."""
    cuda = sys.modules.get("torch.cuda")
    try:
        return _api() if cuda is not None and cuda.is_initialized() else None
    except AttributeError:  # torch is half imported
        return None


@functools.cache
def _api() -> CudaApi:
    return CudaApi(loaded_torch(), load_library())

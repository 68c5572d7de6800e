"""The way to torch, and every private call into it, each with its fallback.

Timing never imports torch: a program that has not done so has no CUDA work to time.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any


def loaded_torch() -> Any:
    return sys.modules.get("torch")


def is_tracing() -> bool:
    """Whether torch.compile is reading this code rather than running it."""
    try:
        return sys.modules["torch"].compiler.is_dynamo_compiling()  # type: ignore[no-any-return]
    except (KeyError, AttributeError):
        return False


def cuda_in_use() -> bool:
    """Whether the program has initialised CUDA. False in a forked child, where it is unusable."""
    try:
        return bool(loaded_torch().cuda.is_initialized())
    except AttributeError:  # torch is absent, or half imported
        return False


class CudaCalls:
    """torch's CUDA calls. The private ones skip Python wrappers that cost more than they do."""

    def __init__(self) -> None:
        torch = loaded_torch()
        self.cuda = cuda = torch.cuda

        def private(name: str, fallback: Any) -> Any:
            return getattr(torch._C, name, fallback)

        self.current_device: Callable[[], int] = private("_cuda_getDevice", cuda.current_device)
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


def in_backward() -> bool:
    """Whether autograd is running this thread. Where torch cannot tell, all counts as forward."""
    task_id = getattr(sys.modules["torch"]._C, "_current_graph_task_id", lambda: -1)
    return bool(task_id() != -1)


def after_backward(callback: Callable[[], None]) -> None:
    """Call back once the running backward pass is over, DDP's wait for its gradients included.

    Where torch cannot do that there is no call, and callers end at their next chance.
    """
    engine = getattr(sys.modules["torch"].autograd.Variable, "_execution_engine", None)
    if queue := getattr(engine, "queue_callback", None):
        queue(lambda: queue(callback))

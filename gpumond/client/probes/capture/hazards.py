"""When a capture has to stand down."""

import os
import sys

from gpumond.client.cuda import profiler_calls
from gpumond.client.cuda.torch_calls import loaded_torch

_SET_BY_NSIGHT = (
    "NSYS_PROFILING_SESSION_ID",
    "NV_COMPUTE_PROFILER_PERFWORKS_DIR",
    "CUDA_INJECTION64_PATH",
)
_GRAPHS_SAFE_FROM = (12, 6)


def reason_to_stand_down(*, on_gpu: bool) -> str | None:
    """From the thread that trains."""
    torch = loaded_torch()
    if torch is None:
        return "the program has not imported torch"
    if not torch.autograd.kineto_available():
        return "this torch was built without Kineto, its profiler"
    if profiler_calls.is_profiler_in_use():
        return "another torch profiler is active, and there can be only one"
    if sys.getprofile() is not None:
        return "a Python profiler is active, which torch's would replace"
    if not on_gpu:
        return None
    if variable := next(filter(os.environ.get, _SET_BY_NSIGHT), None):
        return (
            f"Nsight or a similar tool is attached ({variable} is set), and there can be only one"
        )
    if _is_old(torch.version.cuda) and profiler_calls.instances_of(torch.cuda.CUDAGraph):
        return (
            f"the program uses CUDA graphs, which the profiler of CUDA {torch.version.cuda} can "
            "crash. A torch built for CUDA 12.6 or later is safe"
        )
    return None


def _is_old(version: str | None) -> bool:
    return version is not None and tuple(map(int, version.split(".")[:2])) < _GRAPHS_SAFE_FROM

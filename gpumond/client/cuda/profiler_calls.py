"""The private calls into torch that only a capture makes. Where one is gone, it stands down."""

import gc
import sys
from collections.abc import Iterator
from typing import Any

from gpumond.client.cuda.torch_calls import loaded_torch, private_call

# ruff: noqa: SLF001


def new_profile(*, on_gpu: bool) -> Any:
    """That of torch.profiler wraps this one, and takes seconds to import the compiler."""
    torch, options = loaded_torch(), {"record_shapes": True, "use_kineto": True}
    if on_gpu and torch.__version__ < "2.4":
        return torch.autograd.profiler.profile(use_cuda=True, **options)
    return torch.autograd.profiler.profile(use_device="cuda" if on_gpu else None, **options)


def prepare(profile: Any) -> None:
    profile._prepare_trace()


def start(profile: Any, *, with_stacks: bool) -> None:
    profile.with_stack = with_stacks
    profile._start_trace()


def autograd_nodes() -> int:
    """How many this thread has made. Where torch does not tell, 0."""
    return int(getattr(loaded_torch()._C._autograd, "_get_sequence_nr", lambda: 0)())


def add_metadata(key: str, value_as_json: str) -> None:
    loaded_torch().autograd._add_metadata_json(key, value_as_json)


def mark_maker() -> Any:
    """The public one is an operator: dispatch modes see it, and a graph being traced takes it."""
    torch = loaded_torch()
    return getattr(torch._C._profiler, "_RecordFunctionFast", torch.profiler.record_function)


def is_profiler_in_use() -> bool:
    """Also by another thread, or in the warm-up of a schedule."""
    autograd = loaded_torch().autograd
    if autograd._profiler_enabled() or getattr(autograd.profiler, "_is_profiler_enabled", False):
        return True
    if not autograd.profiler.KinetoStepTracker._step_dict:  # which spares most programs the search
        return False
    profiles = instances_of(autograd.profiler.profile)
    return any(each.entered and each.kineto_results is None for each in profiles)


def instances_of(kind: type) -> list[Any]:
    return [each for each in gc.get_referrers(kind) if type(each) is kind]


def starts_of_profilers() -> Iterator[tuple[Any, str]]:
    """The functions through which any of torch's profilers begins, each by its owner and name."""
    for name in ("_prepare_profiler", "_run_on_profiler_start"):
        yield loaded_torch().autograd.profiler, name


def starts_of_compiling() -> Iterator[tuple[Any, str]]:
    if callbacks := sys.modules.get("torch._dynamo.callback"):
        yield callbacks.callback_handler, "run_start_callbacks"


def keeps_stacks() -> bool:
    """Whether the allocator records them already. Where torch does not tell, it may."""
    return bool(private_call(loaded_torch(), "_cuda_isHistoryEnabled", lambda: True)())


def keep_allocation_stacks(is_on: bool) -> None:
    record = loaded_torch().cuda.memory._record_memory_history
    if is_on:
        record(enabled="state", context="state", stacks="python", max_entries=1)
    else:
        record(enabled=None)

"""Backward passes and optimizer steps that a batch's code makes without telling its framework."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from gpumond.client.cuda.torch_calls import is_tracing, never_compile_alone
from gpumond.client.integrations.loop import Loop
from gpumond.client.patches import Patches, replaced


def watch_passes(loop: Loop, patches: Patches) -> None:
    """None of this is on a model or an optimizer, and outside a batch's code it does nothing."""
    original = torch.autograd.backward

    @functools.wraps(original)
    def backward(*args: Any, **kwargs: Any) -> Any:
        return time_backward(loop, original, *args, **kwargs)

    def before_step(optimizer: Any, args: Any, kwargs: Any) -> Any:
        if is_tracing() or not loop.is_working:
            return None
        if callable(closure := kwargs.get("closure")):
            return args, kwargs | {"closure": _timed_closure(loop, closure)}
        if len(args) == 2 and callable(args[1]):  # after the optimizer itself
            return (args[0], _timed_closure(loop, args[1])), kwargs
        loop.begin_section("optimizer")
        return None

    def after_step(optimizer: Any, args: Any, kwargs: Any) -> None:
        if not is_tracing() and loop.is_working:
            loop.end_section("optimizer")

    never_compile_alone(backward, time_backward, before_step, after_step)
    patches.enter_context(replaced(torch.autograd, "backward", backward))
    patches.enter_context(register_optimizer_step_pre_hook(before_step))
    patches.enter_context(register_optimizer_step_post_hook(after_step))


def time_backward(loop: Loop, backward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if is_tracing() or not loop.is_working or loop.section == "backward":
        return backward(*args, **kwargs)
    loop.begin_section("backward")
    result = backward(*args, **kwargs)  # after an error, the end of the batch's code ends it
    loop.end_section("backward")
    return result


def _timed_closure(loop: Loop, closure: Callable[..., Any]) -> Callable[..., Any]:
    """An optimizer such as L-BFGS makes forward and backward passes within its step."""

    def timed(*args: Any, **kwargs: Any) -> Any:
        loop.end_section("optimizer")
        loss = closure(*args, **kwargs)
        loop.begin_section("optimizer")
        return loss

    return functools.update_wrapper(timed, closure)

"""Putting the hooks in place, each as soon as the program has imported what it hooks."""

import functools
import os
import threading
from collections.abc import Callable

from gpumond.client.auto import compiled, frameworks, hooks
from gpumond.client.auto.relay import Relay
from gpumond.client.timer import timer
from gpumond.startup.sitecustomize import after_import, is_wanted

_HOOKS: list[tuple[str, str, Callable[[Relay], None]]] = [
    ("torch", "see the model's calls", hooks.hook_modules),
    ("torch", "see the data loaders", hooks.hook_loaders),
    ("torch", "see the backward passes", hooks.hook_backward),
    ("torch", "see the optimizers", hooks.hook_optimizers),
    ("torch", "see GradScaler", hooks.hook_scalers),
    ("torch", "see the saves", hooks.hook_torch_save),
    ("torch", "see CUDA graphs", compiled.hook_graphs),
    ("torch", "see compiled functions", compiled.hook_functions),
    ("torch._dynamo", "see the compiler's time", compiled.hook_compiler),
    ("torch.distributed.checkpoint", "see the saves", hooks.hook_distributed_save),
    ("safetensors.torch", "see the saves", hooks.hook_safetensors),
    ("transformers.trainer", "time the Trainer", frameworks.hook_transformers),
    *(
        (package, "time Lightning", functools.partial(frameworks.hook_lightning, package))
        for package in ("lightning.pytorch", "pytorch_lightning")
    ),
]


def instrument() -> None:
    """Time the training in this process with `timer`, as `gpumond run` does."""
    if is_wanted():
        _relay().thread = threading.get_ident()
        timer.session.watchdog.start_early()


@functools.cache
def _relay() -> Relay:
    relay = Relay(timer)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=relay.start_over)
    for module, doing, hook in _HOOKS:
        after_import(module, functools.partial(_install, relay, doing, hook))
    after_import("torch._dynamo", relay.hide_from_compiler)
    return relay


def _install(relay: Relay, doing: str, hook: Callable[[Relay], None]) -> None:
    with timer.session.warnings.isolating(doing):
        hook(relay)

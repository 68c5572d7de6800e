"""How the training is set up, learnt from the objects that the sampled frames work on.

That needs no hook, so it is the same however the loop is timed.
"""

import contextlib
import gc
import os
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from gpumond.client.cuda.torch_calls import (
    awaits_first_batch,
    loaded_torch,
    loader_settings,
    worker_pids,
)
from gpumond.client.probes.stacks import module_of
from gpumond.client.process.threads import Frame, owners_in
from gpumond.model.probes import Activity, Optimizer, Setup

_UPDATES = {"_fused_": "fused", "_multi_tensor_": "foreach", "_single_tensor_": "loop"}
_FORWARD_LOOKS = 16
_SEARCHES = 3  # a loss or a frozen encoder may lie outside autocast
_LONG_SEARCH_S = 0.25
_FROZEN_BY_PYTHON = 2000  # 3.12 starts with some hundreds
_CHANGED_MEANWHILE = AttributeError, RuntimeError, LookupError, TypeError  # or in another torch

Frames = Sequence[Frame]


class SetupWatch:
    def __init__(self) -> None:
        is_blocking = os.environ.get("CUDA_LAUNCH_BLOCKING") == "1"
        self.setup = Setup(workers_restart=False, launch_blocking=is_blocking)
        self._forward_looks = self._searches = 0
        self._counted: set[int] = set()  # models, by id
        self._workers: frozenset[int] = frozenset()

    def look(self, thread: int, frames: Frames, activity: Activity, device: int | None) -> None:
        """At a sample within a training step."""
        if (torch := loaded_torch()) is None:
            return
        with contextlib.suppress(*_CHANGED_MEANWHILE):
            if torch.is_anomaly_enabled():
                self._set(anomaly_detection=True)
            if activity == "optimizer":
                self._look_at_optimizer(thread, frames)
            elif activity == "forward" and self._forward_looks < _FORWARD_LOOKS:
                self._forward_looks += 1
                self._look_at_model(torch, thread, frames, device)

    def look_at_loader(self, iterator: Any) -> None:
        with contextlib.suppress(*_CHANGED_MEANWHILE):
            self._set(loader=loader_settings(iterator))
            before, self._workers = self._workers, worker_pids(iterator)
            if (
                before
                and self._workers
                and awaits_first_batch(iterator)
                and before != self._workers
            ):
                self._set(workers_restart=True)

    def look_for_restart(self, frames: Frames) -> None:
        if any(frame.f_code.co_name == "_get_iterator" for frame in frames):
            self._set(workers_restart=True)

    def _set(self, **facts: Any) -> None:
        if any(getattr(self.setup, name) != value for name, value in facts.items()):
            self.setup = replace(self.setup, **facts)

    def _look_at_optimizer(self, thread: int, frames: Frames) -> None:
        known = self.setup.optimizer
        if known is not None and known.update is not None:
            return
        names = [frame.f_code.co_name for frame in frames]
        update: Any = next((u for n in names for s, u in _UPDATES.items() if n.startswith(s)), None)
        optimizer = next(iter(_owners(thread, frames, "torch.optim.optimizer", "wrapper")), None)
        if optimizer is None or (known is not None and update is None):
            return
        groups = optimizer.param_groups
        tensors = [tensor for group in groups for tensor in group["params"]]
        update = "fused" if groups[0].get("fused") else update
        name = type(optimizer).__name__
        self._set(optimizer=Optimizer(name, len(tensors), update, "fused" in optimizer.defaults))
        self._count_parameters(tensors)

    def _look_at_model(self, torch: Any, thread: int, frames: Frames, device: int | None) -> None:
        is_fp32 = "float32" in (self.setup.parameters or ())
        if (
            is_fp32
            and device is not None
            and self.setup.autocast is None
            and self._searches < _SEARCHES
        ):
            self._look_for_autocast(torch)
        for model in _owners(thread, frames, "torch.nn.modules.module", "_call_impl")[-1:]:
            if id(model) not in self._counted:
                self._counted.add(id(model))
                self._count_parameters(model.parameters())
        is_deterministic = torch.are_deterministic_algorithms_enabled()
        self._set(deterministic=is_deterministic or torch.backends.cudnn.deterministic)
        if device is not None:
            capability = torch.cuda.get_device_capability(device)[0]
            self._set(capability=capability, tf32=_has_tf32(torch.backends.cuda.matmul))

    def _count_parameters(self, tensors: Iterable[Any]) -> None:
        counts: Counter[str] = Counter()
        in_convolutions = 0
        for tensor in tensors:
            counts[_dtype_name(tensor.dtype)] += tensor.numel()
            in_convolutions += tensor.numel() * (tensor.dim() > 2)
        if counts.total() > sum((self.setup.parameters or {}).values()):
            self._set(parameters=dict(counts), convolution_share=in_convolutions / counts.total())

    def _look_for_autocast(self, torch: Any) -> None:
        """Its state is the training thread's own, so we look for its object.

        That takes as long as a garbage collection, and is done only where a GPU may work in fp32.
        """
        began = time.perf_counter()
        for each in gc.get_referrers(torch.autocast, *torch.autocast.__subclasses__()):
            if issubclass(type(each), torch.autocast) and getattr(each, "_enabled", False):
                self._set(autocast=_dtype_name(each.fast_dtype))
                return
        self._searches += 1
        if self._searches == _SEARCHES or time.perf_counter() - began > _LONG_SEARCH_S:
            self._searches = _SEARCHES
            if gc.get_freeze_count() < _FROZEN_BY_PYTHON:  # the search passes frozen objects over
                self._set(autocast="off")


def loader_iterator(thread: int, frames: Frames) -> Any:
    return next(iter(_owners(thread, frames, "torch.utils.data.dataloader", "__next__")), None)


def _owners(thread: int, frames: Frames, module: str, method: str) -> list[Any]:
    codes = {f.f_code for f in frames if f.f_code.co_name == method and module_of(f) == module}
    return owners_in(thread, codes) if codes else []


def _has_tf32(matmul: Any) -> bool:
    """From torch 2.9 on, the old setting cannot be read once the new one has been set."""
    return getattr(matmul, "fp32_precision", None) == "tf32" or bool(matmul.allow_tf32)


def _dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")

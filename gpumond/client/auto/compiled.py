"""Hooks on what hides a loop's events: compiled functions and CUDA graphs. And on the compiler."""

import functools
import inspect
import sys
import weakref
from collections.abc import Callable
from typing import Any

from gpumond.client.auto.models import Model
from gpumond.client.auto.relay import Relay
from gpumond.client.cuda.torch_calls import pass_for_compiled, tensors_in, tracing_check
from gpumond.client.record.marks import Start


def hook_functions(relay: Relay) -> None:
    """A model that is called within a compiled function is not seen, so that stands for it."""
    torch, is_tracing = sys.modules["torch"], tracing_check()
    original = torch.compile

    def watched(compiled: Callable[..., Any], model: Any) -> Callable[..., Any]:
        function = _CompiledFunction(relay, model)

        @functools.wraps(compiled)
        def call(*args: Any, **kwargs: Any) -> Any:
            if is_tracing() or relay.is_inside or relay.skipper.left or not relay.hears("forward"):
                return compiled(*args, **kwargs)
            relay.tell(function.begin, args)
            with relay:
                result = compiled(*args, **kwargs)
            relay.tell(function.end, result)
            return result

        pass_for_compiled(call)
        relay.add_hooks(call)
        return call

    def compile(model: Any = None, *args: Any, **kwargs: Any) -> Any:  # noqa: A001
        if not is_tracing():
            relay.lifted.is_allowed = False
            relay.catch_up()
        result = original(model, *args, **kwargs)
        if is_tracing() or model is None or result is model or not inspect.isfunction(result):
            return result
        return watched(result, model)

    relay.replace(torch, "compile", compile)


class _CompiledFunction:
    """Its first calls tell whether it is a forward pass, an update, both, or something else."""

    def __init__(self, relay: Relay, function: Any) -> None:
        torch = sys.modules["torch"]
        self._relay = relay
        self._has_gradients = torch.is_grad_enabled
        self._model = Model()
        self._is_forward: bool | None = None
        self.updates = isinstance(getattr(function, "__self__", None), torch.optim.Optimizer)
        self._ends_forward = False
        self._passes_before = 0

    def begin(self, args: Any) -> None:
        finder, updates = self._relay.finder, self._relay.updates
        self._passes_before, self._ends_forward = finder.backward_passes, False
        updates.was_compiled = False
        if self.updates and not self._is_forward:
            updates.begin(id(self))
        elif self._is_forward is not False and self._relay.marker.section != "optimizer":
            self._ends_forward = finder.calling(self._model, None, args, self._has_gradients())
            updates.after_backward = id(self) if self.updates else None

    def end(self, result: Any) -> None:
        finder, marker, updates = self._relay.finder, self._relay.marker, self._relay.updates
        has_backward = finder.backward_passes > self._passes_before
        if self._is_forward is None and finder.is_training and self._has_gradients():
            self._is_forward = has_backward or any(t.requires_grad for t in tensors_in(result))
            self._ends_forward |= not self._is_forward
        if self._ends_forward and marker.section == "forward":
            marker.end_section()
        if updates.was_compiled and not self.updates and marker.section != "optimizer":
            self.updates = True
            updates.begin(id(self))
        if self.updates:
            updates.end_compiled()


def hook_graphs(relay: Relay) -> None:
    """Nothing is timed in a capture. What it held says what each replay is."""
    graph_class, is_tracing = sys.modules["torch"].cuda.CUDAGraph, tracing_check()
    begin, end, original = graph_class.capture_begin, graph_class.capture_end, graph_class.replay
    contents: weakref.WeakKeyDictionary[Any, tuple[set[str], Model]] = weakref.WeakKeyDictionary()

    def capture_begin(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = begin(self, *args, **kwargs)
        if not relay.is_inside and relay.hears("capture"):
            relay.captured = set()
            contents[self] = relay.captured, Model()
        return result

    def capture_end(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self in contents:
            relay.captured = None
        return end(self, *args, **kwargs)

    def replay(self: Any) -> Any:
        if is_tracing() or relay.is_inside or self not in contents:
            return original(self)
        sections, model = contents[self]
        if relay.skipper.left and "optimizer" not in sections:
            return original(self)
        if relay.skipper.passes_update(id(self)):
            try:
                return original(self)
            finally:
                relay.update_ends(id(self))
        if not relay.hears("replay"):
            return original(self)
        relay.tell(relay.finder.replay_begins, sections, model, id(self))
        with relay:
            result = original(self)
        relay.tell(relay.finder.replay_ends, sections, id(self))
        if "optimizer" in sections:
            relay.tell(relay.skipper.after_update, id(self))
        return result

    for hook in (capture_begin, capture_end, replay):
        relay.replace(graph_class, hook.__name__, hook)


def hook_compiler(relay: Relay) -> None:
    """The callbacks that torch offers are erased by a reset, so this takes their callers' place."""
    compiling: list[Start | None] = []

    def begin() -> None:
        relay.lifted.is_allowed = False
        is_timed = not compiling and relay.marker.session.source is not None
        compiling.append(
            relay.tell(relay.marker.begin_compiling, relay.thread) if is_timed else None
        )

    def end() -> None:
        if compiling and (start := compiling.pop()) is not None:
            relay.tell(relay.marker.session.recorder.end, start)

    callbacks = sys.modules.get("torch._dynamo.callback")
    if callbacks is None:  # before torch 2.3
        _surround(relay, sys.modules["torch._dynamo.convert_frame"], "_compile", begin, end)
    else:
        handler = type(callbacks.callback_handler)
        _surround(relay, handler, "run_start_callbacks", begin, lambda: None)
        _surround(relay, handler, "run_end_callbacks", lambda: None, end)


def _surround(
    relay: Relay, owner: Any, name: str, before: Callable[[], None], after: Callable[[], None]
) -> None:
    original = getattr(owner, name)

    def call(*args: Any, **kwargs: Any) -> Any:
        before()
        try:
            return original(*args, **kwargs)
        finally:
            after()

    relay.replace(owner, name, call)

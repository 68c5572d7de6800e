"""Timing the forward and backward of each module, without changing what it computes.

Full backward hooks would wrap tensors, which breaks in-place operations. Instead each autograd
node is claimed by the module call that made it, and tells us when autograd is about to run it.
"""

import contextlib
import functools
import threading
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from gpumond.client.cuda.torch_calls import after_backward, in_backward, tensors_in
from gpumond.client.profile.base import Profile, unlogged_session
from gpumond.client.profile.calls import watching_calls
from gpumond.client.record.marks import Outcome, Start
from gpumond.client.record.tree import Node
from gpumond.client.session import Session
from gpumond.client.settings import require_count
from gpumond.model.errors import SettingError
from gpumond.model.region_stats import path_part


@dataclass(eq=False)
class _Call:
    """One call of a module."""

    module: Any
    name: str
    caller: "_Call | None"
    start: Start | None = None  # of its forward; None in a step that is not timed

    def with_callers(self) -> list["_Call"]:
        return [*(self.caller.with_callers() if self.caller else ()), self]


@dataclass
class _Stacks(threading.local):
    """Each thread's open calls. Autograd has a thread for each GPU."""

    forward: list[_Call] = field(default_factory=list)


_Backward = list[tuple[_Call, Start]]


class _ModuleProfile(Profile):
    def __init__(self, session: Session, by: str, every: int) -> None:
        super().__init__(session, ranked=by == "type")
        self.active = True
        self._every = every
        self._outermost_calls: Counter[str] = Counter()
        self._stacks = _Stacks()
        self._backward: dict[int, _Backward] = {}  # by thread
        self._claim_key = f"gpumond.{id(self)}"

    def before_forward(self, name: str, module: Any, args: Any, kwargs: Any) -> None:
        with self._session.warnings.isolating("profile a module"):
            stack, recomputing = self._stacks.forward, in_backward()
            backward = self._backward.get(threading.get_ident(), []) if recomputing else []
            if not stack and not recomputing:
                self.end_backward("abandoned")  # one that raised, and so never called back
            caller = stack[-1] if stack else backward[-1][0] if backward else None
            call = _Call(module, name, caller)
            stack.append(call)
            if self._is_timed(call, recomputing):
                self._claim((args, kwargs), caller)
                parent = stack[-2].start if len(stack) > 1 else None
                node = self._node_of("recompute" if recomputing else "forward", name, parent)
                interrupted = () if parent else tuple(start for _, start in reversed(backward))
                call.start = self._recorder.interrupt(interrupted, node, parent)

    def after_forward(self, module: Any, output: Any) -> None:
        stack = self._stacks.forward
        if stack and stack[-1].module is module:
            call = stack.pop()
            if call.start is not None:
                with self._session.warnings.isolating("profile a module"):
                    self._recorder.end(call.start)
                    self._claim(output, call)

    def end_backward(self, outcome: Outcome = None) -> None:
        for thread in list(self._backward):
            for _, start in reversed(self._backward.pop(thread, [])):
                self._recorder.end(start, outcome)

    def _is_timed(self, call: _Call, recomputing: bool) -> bool:
        if call.caller is not None or recomputing:
            return call.caller is not None and call.caller.start is not None
        self._outermost_calls[call.name] += 1
        return (self._outermost_calls[call.name] - 1) % self._every == 0

    def _node_of(self, direction: str, name: str, parent: Start | None) -> Node:
        path = f"{direction}/{name}" if name else direction
        return self._node(path, parent.node.site.path if parent else None)

    def _claim(self, value: Any, call: _Call | None) -> None:
        """Give `call` all the nodes behind `value` that no other call has."""
        nodes = [tensor.grad_fn for tensor in tensors_in(value)]
        hook = functools.partial(self._before_node, call)
        while nodes:
            node = nodes.pop()
            # A parameter's node outlives the step. It runs within the module that used it last.
            if node is None or hasattr(node, "variable") or self._claim_key in node.metadata:
                continue
            node.metadata[self._claim_key] = True
            node.register_prehook(hook)
            nodes += [following for following, _ in node.next_functions]

    def _before_node(self, call: _Call | None, gradients: Any) -> None:
        """Autograd runs nodes in the reverse order of their making, so a call's are together."""
        if not self.active:
            return
        with self._session.warnings.isolating("profile a module"):
            if not self._backward:
                after_backward(self.end_backward)
            stack = self._backward.setdefault(threading.get_ident(), [])
            wanted = call.with_callers() if call else []
            while stack and (
                len(stack) > len(wanted) or stack[-1][0] is not wanted[len(stack) - 1]
            ):
                self._recorder.end(stack.pop()[1])
            for each in wanted[len(stack) :]:
                parent = stack[-1][1] if stack else None
                node = self._node_of("backward", each.name, parent)
                stack.append((each, self._recorder.begin(node, parent)))


def _named_modules(model: Any, by: str, depth: int | None) -> list[tuple[Any, str]]:
    import torch

    if not isinstance(model, torch.nn.Module):
        raise SettingError(
            f"profile_modules() takes a torch.nn.Module, not {type(model).__name__}."
        )
    if by not in ("name", "type"):
        raise SettingError(f'by={by!r} cannot be used. Give "name" or "type".')
    if isinstance(model, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
        model = model.module
    return [
        (module, name and path_part(name if by == "name" else type(module).__name__))
        for name, module in model.named_modules()
        if depth is None or not name or name.count(".") < depth
    ]


@contextlib.contextmanager
def profile_modules(
    model: Any, *, by: Literal["name", "type"] = "name", depth: int | None = None, every: int = 1
) -> Iterator[Profile]:
    """Time each module down to `depth` levels below `model`, in one of `every` calls of it."""
    require_count("every", every, 1)
    require_count("depth", depth or 0, 0)
    names = _named_modules(model, by, depth)
    with unlogged_session() as session, contextlib.ExitStack() as undo:
        profile = _ModuleProfile(session, by, every)
        undo.callback(profile.end_backward, "abandoned")
        undo.callback(setattr, profile, "active", False)  # a node's hook goes with its graph
        undo.enter_context(watching_calls(names, profile.before_forward, profile.after_forward))
        yield profile

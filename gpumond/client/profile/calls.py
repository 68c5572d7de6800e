"""Hearing of the calls of some modules, without putting anything on them.

A hook would go into each copy and pickle of its module, and TorchScript would try to compile it.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from gpumond.client.cuda.torch_calls import is_tracing, never_compile_alone
from gpumond.client.patches import replaced


@contextlib.contextmanager
def watching_calls(
    modules: Sequence[tuple[Any, str]],
    before: Callable[[str, Any, Any, Any], None],
    after: Callable[[Any, Any], None],
) -> Iterator[None]:
    """Calls `before(name, module, args, kwargs)` and, even on an error, `after(module, output)`."""
    import torch

    names = {_key(module): name for module, name in modules}
    original = torch.nn.Module.__call__
    uncompiled: Any = torch.compiler.disable
    before, after = uncompiled(before), uncompiled(after)

    @functools.wraps(original)
    def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_tracing() or (name := names.get(_key(module))) is None:
            return original(module, *args, **kwargs)
        output = None
        before(name, module, args, kwargs)
        try:
            output = original(module, *args, **kwargs)
        finally:
            after(module, output)
        return output

    never_compile_alone(call, _key)
    try:
        with replaced(torch.nn.Module, "__call__", call):
            yield
    finally:
        names.clear()  # a model that was compiled meanwhile goes on calling `call`


def _key(module: Any) -> int:
    """DataParallel's replicas of a module share its table of hooks."""
    return id(vars(module).get("_forward_hooks", module))

"""The way to torch, and every private call into it, each with its fallback.

Timing never imports torch: a program that has not done so has no CUDA work to time.
"""

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from gpumond.model.probes import Loader


def loaded_torch() -> Any:
    return sys.modules.get("torch")


def _is_tracing() -> bool:
    try:
        torch = sys.modules["torch"]
        if hasattr(torch.compiler, "is_dynamo_compiling"):  # torch.compile catches no exception
            return torch.compiler.is_dynamo_compiling()  # type: ignore[no-any-return]
        return bool(torch._utils.is_compiling())  # before torch 2.3
    except (KeyError, AttributeError):
        return False


def never_compile_alone(*functions: Callable[..., Any]) -> None:
    """torch.compile still reads them as part of a caller. Without this, it may recompile more."""
    with contextlib.suppress(ImportError):
        from torch._dynamo.eval_frame import skip_code

        for function in functions:
            skip_code(function.__code__)


def run_while_compiling(function: Callable[[], bool]) -> Callable[[], bool]:
    """The compiler calls it, and the compiled code does not.

    `torch.compiler.assume_constant_result` does the same, but takes seconds to import the compiler.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def script_as(original: Any, stand_in: Any) -> None:
    """TorchScript knows some functions, such as `torch.save`, by their identity."""
    builtins = sys.modules.get("torch.jit._builtins")
    if builtins is not None and (operator := builtins._find_builtin(original)):
        builtins._register_builtin(stand_in, operator)


def pass_for_compiled(wrapper: Any) -> None:
    """torch.compile then finds the original function behind it, as it does behind its own."""
    if hasattr(wrapper, "_torchdynamo_wrapper_id"):
        wrapper._torchdynamo_wrapper_id = id(wrapper)


def frame_hook_setter() -> Callable[[Any], Any]:
    """Sets what torch.compile does with this thread's new frames, and gives what it did before."""
    return loaded_torch()._C._dynamo.eval_frame.set_eval_frame  # type: ignore[no-any-return]


def tracing_check() -> Callable[[], bool]:
    return getattr(getattr(loaded_torch(), "compiler", None), "is_dynamo_compiling", _is_tracing)


is_tracing = tracing_check()
"""Whether torch.compile is reading this code rather than running it.

torch's own function costs a quarter of ours. Changing over to it later would cause a recompile.
"""


def whole_graph_no_op() -> type | None:
    """While this thread compiles with `fullgraph`: the context manager that patches settings."""
    with contextlib.suppress(KeyError, AttributeError):
        if sys.modules["torch._dynamo.symbolic_convert"].tls.current_tx.one_graph:
            return sys.modules["torch._dynamo.decorators"].DynamoConfigPatchProxy  # type: ignore[no-any-return]
    return None


def distributed_rank() -> tuple[int, int] | None:
    """Rank and world size, while torch.distributed is initialised."""
    with contextlib.suppress(AttributeError, RuntimeError, ValueError):  # absent, or just ended
        distributed = loaded_torch().distributed
        if distributed.is_available() and distributed.is_initialized():
            return distributed.get_rank(), distributed.get_world_size()
    return None


def loader_worker() -> int | None:
    with contextlib.suppress(AttributeError):
        return int(loaded_torch().utils.data.get_worker_info().id)
    return None


def private_call(torch: Any, name: str, fallback: Any) -> Any:
    return getattr(torch._C, name, fallback)


def is_torch_function(name: str) -> bool:
    """Whether torch, its tensors or `torch.nn.functional` have something of that name."""
    places = (sys.modules.get(module) for module in ("torch", "torch.nn.functional"))
    is_function = any(name in vars(place) for place in places if place)
    return is_function or hasattr(getattr(loaded_torch(), "Tensor", None), name)


def version_of(tensor: Any) -> int:
    """How often it has been changed in place."""
    return int(getattr(tensor, "_version", 0))


def batches_left(iterator: Any) -> int:
    """Of a DataLoader's iterator; 0 where that is not known."""
    try:
        return int(len(iterator) - iterator._num_yielded)
    except (TypeError, AttributeError, NotImplementedError):
        return 0


def awaits_first_batch(iterator: Any) -> bool:
    """Of an epoch, which no worker has been able to make ahead."""
    return bool(getattr(iterator, "_num_workers", 0)) and not getattr(iterator, "_num_yielded", 1)


def worker_pids(iterator: Any) -> frozenset[int]:
    return frozenset(worker.pid for worker in getattr(iterator, "_workers", ()))


def loader_settings(iterator: Any) -> Loader:
    """Of a DataLoader's iterator. Raises AttributeError where torch keeps them otherwise."""
    batch_size = getattr(iterator._index_sampler, "batch_size", None)
    return Loader(
        num_workers=int(iterator._num_workers),
        pin_memory=bool(iterator._pin_memory),
        persistent_workers=bool(iterator._persistent_workers),
        prefetch_factor=getattr(iterator, "_prefetch_factor", None),
        batch_size=batch_size if type(batch_size) is int else None,
        is_iterable=bool(iterator._dataset_kind),
    )


def dataset_of(iterator: Any) -> object:
    """That of a DataLoader's iterator, or the whole of which it is a Subset."""
    dataset = getattr(iterator, "_dataset", None)
    while dataset is not None and type(dataset) is sys.modules["torch"].utils.data.Subset:
        dataset = dataset.dataset
    return dataset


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


def dispatch_mode(run: Callable[[Any, Any, Any], Any]) -> Any:
    """A context in which `run(operator, args, kwargs)` stands in for each operator.

    The class lies in a private module, but torch's manual teaches it under this name.
    """
    from torch.utils._python_dispatch import TorchDispatchMode

    class Mode(TorchDispatchMode):  # type: ignore[no-untyped-call,unused-ignore]
        supports_higher_order_operators = True

        @classmethod
        def ignore_compile_internals(cls) -> bool:
            """Or torch.compile would run everything eagerly, and fail with `fullgraph`."""
            return True

        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            return run(func, args, kwargs or {})

    return Mode()  # type: ignore[no-untyped-call,unused-ignore]


def tensors_in(value: Any) -> Iterator[Any]:
    """The tensors in any nesting of lists, tuples, mappings and dataclasses."""
    if isinstance(value, sys.modules["torch"].Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)
    elif dataclasses.is_dataclass(value):
        yield from tensors_in([getattr(value, f.name, None) for f in dataclasses.fields(value)])

"""What a stack is doing to the GPU, going by the call at its end."""

from typing import Literal

from gpumond.model.locations import FRAMEWORKS
from gpumond.model.probes import Stack

Blocking = Literal["sync", "blocking_copy", "pageable_copy", "empty_cache"]
"""Calls that wait for the GPU."""

COPIES = ("blocking_copy", "pageable_copy")
TRACEBACKS = ("traceback.", "linecache.", "torch.fx.traceback.")  # which anomaly detection takes
IN_MODEL = ("forward", "backward", "optimizer")

_SYNCS = frozenset({
    "item", "synchronize", "_cuda_synchronize", "masked_select", "_unique2", "unique_dim",
    "unique_consecutive", "is_nonzero",
})  # fmt: skip
# These wait only with certain arguments, or NumPy has them too.
_POSSIBLE_SYNCS = frozenset({
    "bool", "tolist", "nonzero", "argwhere", "unique", "equal", "allclose", "__getitem__",
    "__setitem__", "where", "repeat_interleave", "bincount", "multinomial", "inv", "inverse",
    "solve", "cholesky", "eig", "eigh", "svd", "pinv", "lstsq", "histc", "one_hot", "ctc_loss",
    "nms", "float", "int",
})  # fmt: skip
_PLAIN_PYTHON_TOO = frozenset({
    "max", "min", "sum", "any", "all", "range", "arange", "isnan", "isfinite", "round", "normal",
})  # fmt: skip
_MAKERS = frozenset({"tensor", "as_tensor", "new_tensor"})
_TO_THE_GPU = frozenset({"to", "cuda", "copy_", "type_as"})
_UNTELLING = ("_", "<", "decorate_", "wrap", "inner")
_LAUNCHERS = FRAMEWORKS | {"apex", "einops", "flash_attn", "triton", "xformers"}


def blocking_of(stack: Stack) -> Blocking | None:
    """What the call would be, if it waits."""
    if stack.innermost.endswith(".empty_cache"):
        return "empty_cache"
    if stack.innermost.startswith("torch.optim"):  # which reads step counts that are on the CPU
        return None
    if (
        stack.call in _SYNCS | _POSSIBLE_SYNCS | _PLAIN_PYTHON_TOO
        or "._tensor_str." in stack.innermost
    ):
        return "sync"
    if stack.call == "cpu":
        return "blocking_copy"
    return "pageable_copy" if stack.call in _TO_THE_GPU | _MAKERS else None


def waits_at_least(stack: Stack) -> float:
    """The share of its time with the GPU still busy, without which it is taken for plain work.

    A sync ends as the queue runs empty, and Python goes on. Within a model, `to` is mostly a cast.
    """
    if "._tensor_str." in stack.innermost:
        return 0.0
    if stack.call in _PLAIN_PYTHON_TOO:
        return 0.8
    is_cast = stack.call in _TO_THE_GPU and stack.activity in IN_MODEL
    return 0.25 if is_cast or stack.call in _POSSIBLE_SYNCS or stack.call in _MAKERS else 0.0


def is_launching(stack: Stack) -> bool:
    """Whether it is a library at its ordinary work of launching kernels, or is our own code."""
    package = stack.innermost.partition(".")[0]
    if package == "gpumond":
        return True
    is_library = package in _LAUNCHERS or stack.innermost.startswith(TRACEBACKS) or not stack.own
    return stack.activity in IN_MODEL and is_library


def call_of(stack: Stack) -> str:
    """What the user's line called, for people: "item()", or "torch.save()"."""
    if stack.library:
        package, function = stack.library.partition(".")[0], stack.library.rpartition(".")[2]
        return "" if function.startswith(_UNTELLING) else f"{package}'s {function}()"
    is_named = stack.call not in ("", "bool") and not stack.call.startswith("_")
    return f"{stack.call}()" if is_named else ""

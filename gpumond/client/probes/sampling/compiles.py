"""Each run of torch.compile's compiler, from the figures that torch keeps of its last few."""

import re
import sys
from collections.abc import Iterator
from typing import Any

from gpumond.model.locations import Location
from gpumond.model.probes import Compile

# torch's own reason quotes the program's values, which a log must not hold.
_REASONS = (
    (r"size mismatch at index (\d+)", "an input has a new size in dimension {}"),
    (r"stride mismatch", "an input has a new memory layout"),
    (r"rank mismatch|\.size\(\)\[|\.shape\[", "an input has a new shape"),
    (r"dtype mismatch", "an input has another dtype"),
    (r"requires_grad mismatch", "an input's requires_grad has changed"),
    (r"GLOBAL_STATE", "gradients, autocast or another global setting were switched"),
    (r"\.training\b", "the model was switched between train() and eval()"),
    (r"___check_obj_id|___check_type_id|__code__", "it meets a new object or function"),
    (r"len\(|dict_keys|KeyError", "a list or dict that it reads has a new length"),
    (r"==|<=|>=|<|>", "a Python value that it reads has changed"),
)


class CompileWatch:
    def __init__(self) -> None:
        self._last: object = None

    def new_compiles(self, step: int | None) -> Iterator[Compile]:
        read = getattr(sys.modules.get("torch._dynamo.utils"), "get_compilation_metrics", list)
        known: list[Any] = read()
        if not known or known[-1] is self._last:
            return
        first = next((n + 1 for n, each in enumerate(known) if each is self._last), 0)
        self._last = known[-1]
        for metrics in known[first:]:
            yield _compile_of(vars(metrics), step)


def _compile_of(metrics: dict[str, Any], step: int | None) -> Compile:
    function = None
    if metrics.get("co_filename"):
        function = Location(metrics["co_filename"], metrics["co_firstlineno"], metrics["co_name"])
    seconds = (metrics.get("duration_us") or 0) / 1e6 or metrics.get("entire_frame_compile_time_s")
    number = str(metrics.get("compile_id")).partition("/")[2]  # of this function's compiles
    is_recompile = bool(metrics.get("cache_size")) or number not in ("", "0")
    reason = _reason_in(str(metrics.get("recompile_reason") or "")) if is_recompile else None
    return Compile(function, step, round((seconds or 0.0) * 1e3, 1), is_recompile, reason)


def _reason_in(text: str) -> str | None:
    for pattern, words in _REASONS:
        if match := re.search(pattern, text.partition("#")[0]):
            return words.format(*match.groups())
    return None

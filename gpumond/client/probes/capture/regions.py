"""Putting the timer's regions into torch's trace."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from gpumond.client.cuda.torch_calls import loaded_torch
from gpumond.client.patches import replaced
from gpumond.client.record.marks import Start
from gpumond.client.record.recorder import Recorder
from gpumond.client.record.tree import Node
from gpumond.client.warnings import Warnings
from gpumond.model.region_stats import Site


class Annotations:
    """Named stretches of one thread's time in the trace. None may outlast the profiler."""

    def __init__(self) -> None:
        self.is_on = False
        self._thread = threading.get_ident()
        self._open: dict[object, Any] = {}

    def begin(self, key: object, name: str) -> None:
        if self.is_on and threading.get_ident() == self._thread:
            self._open[key] = loaded_torch().profiler.record_function(name).__enter__()

    def end(self, key: object) -> None:
        if threading.get_ident() == self._thread and key in self._open:
            self._open.pop(key).__exit__(None, None, None)

    def end_all(self) -> None:
        for key in reversed(list(self._open)):
            self.end(key)


@contextlib.contextmanager
def annotating(
    recorder: Recorder,
    annotations: Annotations,
    before_region: Callable[[Site], None],
    warnings: Warnings,
) -> Iterator[None]:
    """It stands in for two of the recorder's methods, so that regions pay nothing otherwise."""
    begin, end = Recorder.begin, Recorder.end

    def annotated_begin(self: Recorder, node: Node, *args: Any, **kwargs: Any) -> Start:
        start = begin(self, node, *args, **kwargs)
        if self is recorder and node.label is not None:
            with warnings.isolating("mark the regions of a capture"):
                before_region(node.site)
                annotations.begin(start, node.site.path)
        return start

    def annotated_end(self: Recorder, start: Start, *args: Any, **kwargs: Any) -> Any:
        with warnings.isolating("mark the regions of a capture"):
            annotations.end(start)
        return end(self, start, *args, **kwargs)

    with replaced(Recorder, "begin", annotated_begin), replaced(Recorder, "end", annotated_end):
        yield

"""One occurrence of a region, from its entry until it has been counted."""

from collections.abc import Iterator
from threading import get_ident
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gpumond.client.gpus import Gpu, Lane
    from gpumond.client.memory import Reading, Use
    from gpumond.client.tree import Node


class Span:
    """Its thread fills it in until it is closed, and the resolver's thread from then on.

    `began` and `ended` are readings of `perf_counter`.
    """

    __slots__ = (
        "began", "closed", "counts", "end_event", "ended", "gpu", "gpu_away_ms", "gpu_inner_ms",
        "gpu_ms", "host_inner_ms", "host_ms", "interrupts", "lag_ms", "lane", "memory",
        "memory_before", "node", "occurrence", "overlapped", "owner", "parent", "raised",
        "start_event", "step", "thread", "weight",
    )  # fmt: skip

    def __init__(self, node: "Node", parent: "Span | None", step: int | None, weight: int) -> None:
        self.node = node
        self.parent = parent
        self.step = step
        self.weight = weight  # the occurrences that it stands for; 0 if it is only counted
        self.occurrence = next(node.occurrences)
        self.thread = get_ident()
        self.owner: object = None  # the Region that is to close it
        self.closed = self.raised = self.overlapped = False
        self.began = self.ended = 0.0
        self.host_ms = self.host_inner_ms = self.gpu_inner_ms = self.gpu_away_ms = 0.0
        self.gpu: Gpu | None = None
        self.lane: Lane | None = None
        self.start_event: Any = None
        self.end_event: Any = None  # set for as long as the GPU's time is awaited
        self.gpu_ms: float | None = None
        self.lag_ms: float | None = None
        self.memory_before: Reading | None = None
        self.memory: Use | None = None
        self.interrupts: tuple[Span, ...] = ()  # the open spans whose time excludes this one's
        self.counts: dict[str, float] | None = None

    def give_up_gpu_time(self) -> None:
        """An event may be recorded again while it is pending, so these are free at once."""
        if self.gpu is not None:
            self.gpu.idle_events.extend(filter(None, (self.start_event, self.end_event)))
        self.start_event = self.end_event = None


def open_chain(span: Span | None) -> Iterator[Span]:
    """`span` and those around it that are still open, innermost first."""
    while span is not None:
        if not span.closed:
            yield span
        span = span.parent


def innermost_open(span: Span | None) -> Span | None:
    return next(open_chain(span), None)

"""Summing a trace up as a Capture, whose size does not depend on the trace's."""

import bisect
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from gpumond.model.captures import Capture, ClassTime, Line, Operator, SlowWork
from gpumond.model.errors import GpumondError
from gpumond.model.trace_marks import STEP_PREFIX
from gpumond.report.analyse.capture import gaps
from gpumond.report.analyse.capture.causes import slow_work
from gpumond.report.analyse.capture.classes import class_of, short_name
from gpumond.report.analyse.capture.peaks import peak_tflops
from gpumond.report.analyse.capture.stacks import Stacks
from gpumond.report.analyse.capture.work import (
    PRODUCT_CLASSES,
    Work,
    as_operator,
    cpu_work,
    dearest_groups,
    gpu_work,
    is_graph_launch,
    operator_key,
    total_ms,
)
from gpumond.report.read.records import Progress
from gpumond.report.read.traces import OPTIMIZER_PREFIX, HostEvent, Kind, Trace, read_trace

_MOST_OPERATORS = 100
_MOST_OF_OTHERS = 10
_COUNTED_SHARE = 0.9
_SHORTEST_MS = 1e-6


def summarize_trace(
    path: Path, progress: Progress | None = None, *, steps: int | None = None
) -> Capture:
    """Of its first `steps`, or all. Raises GpumondError if it is no whole trace, or too large."""
    trace = read_trace(path, progress)
    if steps is not None:
        _cut_after(trace, steps)
    marked, timeline = _marked_steps(trace), trace.gpu or gaps.operators_of(trace)
    if not timeline:
        raise GpumondError(f"{path} holds no operators or kernels within its steps.")
    pauses = gaps.find_pauses(trace, marked)
    stacks = Stacks(trace.host, (probe for pause in pauses for probe in pause.probes()))
    on_gpu, card = bool(trace.gpu), trace.card.name
    works = gpu_work(trace.gpu, stacks) if on_gpu else cpu_work(stacks)
    span_ms, busy_ms = _extent_ms(timeline), gaps.covered_ms(timeline)
    duration_ms = max(_extent_ms([*timeline, *marked]), _SHORTEST_MS)
    communication_ms, exposed_ms = _communication_ms(trace)
    slow = [*slow_work(works, trace.card), *_exposed_communication(works, exposed_ms)]
    operators = dearest_groups(works, operator_key)[:_MOST_OPERATORS]
    classes = dearest_groups(works, lambda work: work.work_class)
    return Capture(
        trace=str(path),
        rank=trace.rank,
        device="gpu" if on_gpu else "cpu",
        card=card,
        steps=len(marked) or _optimizer_steps(trace),
        duration_ms=duration_ms,
        busy_ms=busy_ms,
        span_ms=span_ms if on_gpu else None,
        idle_ms=max(span_ms - busy_ms, 0.0) if on_gpu else None,
        communication_ms=communication_ms if on_gpu else None,
        exposed_communication_ms=exposed_ms if on_gpu else None,
        tflops=_whole_tflops(works, duration_ms),
        peak_tflops=peak_tflops(card, "half"),
        lines_known=_lines_known(trace),
        has_shapes=any(call.event.inputs.shapes for call in stacks.calls),
        has_graphs=any(map(is_graph_launch, stacks.launches)),
        damaged_events=trace.damaged,
        classes=tuple(ClassTime(group[0].work_class, total_ms(group)) for group in classes),
        operators=tuple(as_operator(group, card) for group in operators),
        products=_products(works, card),
        lines=_lines(works),
        gaps=tuple(gaps.explained(pauses, stacks)[:_MOST_OF_OTHERS]),
        slow_work=tuple(sorted(slow, key=lambda each: each.saving_ms, reverse=True)),
    )


def _cut_after(trace: Trace, steps: int) -> None:
    """A capture that is cut short ends with a part of a step. The GPU's work goes by its launch."""
    starts = sorted(event.start for event in trace.host if event.name.startswith(STEP_PREFIX))
    if len(starts) > steps:
        end = starts[steps]
        late = {e.link for e in trace.host if e.kind is Kind.RUNTIME and e.start >= end}
        trace.host = [event for event in trace.host if event.start < end]
        trace.gpu = [event for event in trace.gpu if event.correlation not in late]


def _extent_ms(spans: Sequence[gaps.Span]) -> float:
    return (max(span.end for span in spans) - min(span.start for span in spans)) / 1e3


def _marked_steps(trace: Trace) -> list[HostEvent]:
    """The profiler's last step() can open a step in which nothing happens any more."""
    starts = sorted(
        event.start for event in trace.host if event.kind is Kind.OPERATOR or "Launch" in event.name
    )
    return [
        event
        for event in trace.host
        if event.name.startswith(STEP_PREFIX)
        and bisect.bisect_left(starts, event.start) < bisect.bisect_left(starts, event.end)
    ]


def _optimizer_steps(trace: Trace) -> int | None:
    names = (event.name for event in trace.host if event.kind is Kind.ANNOTATION)
    counts = Counter(name for name in names if name.startswith(f"{OPTIMIZER_PREFIX}step#"))
    return min(counts.values(), default=None)


def _communication_ms(trace: Trace) -> tuple[float, float]:
    """How long it ran, and how long nothing else ran beside it."""
    names = {event.name for event in trace.gpu}
    collectives = {name for name in names if class_of(None, name) == "communication"}
    alone_ms = gaps.covered_ms(trace.gpu)
    alone_ms -= gaps.covered_ms(event for event in trace.gpu if event.name not in collectives)
    return gaps.covered_ms(event for event in trace.gpu if event.name in collectives), alone_ms


def _exposed_communication(works: Sequence[Work], exposed_ms: float) -> list[SlowWork]:
    collectives = [work for work in works if work.work_class == "communication"]
    if not collectives or not exposed_ms:
        return []
    dearest = dearest_groups(collectives, operator_key)[0]
    operator, kernel = as_operator(dearest, None), short_name(dearest[0].kernel)
    return [SlowWork("exposed_communication", exposed_ms, exposed_ms, operator, kernel)]


def _is_counted(work: Work) -> bool:
    return work.call is not None and work.call.counted is not None


def _whole_tflops(works: Sequence[Work], duration_ms: float) -> float | None:
    """None unless the FLOPs of nearly all products are known."""
    products = [work for work in works if work.work_class in PRODUCT_CLASSES]
    flops = sum(work.flops for work in products)
    if not flops or total_ms(filter(_is_counted, products)) < _COUNTED_SHARE * total_ms(products):
        return None
    return flops / duration_ms / 1e9


def _products(works: Sequence[Work], card: str | None) -> tuple[Operator, ...]:
    groups = dearest_groups(
        filter(_is_counted, works), lambda w: (operator_key(w), w.inputs.shapes)
    )
    with_flops = [group for group in groups if any(work.flops for work in group)]
    return tuple(as_operator(group, card) for group in with_flops[:_MOST_OF_OTHERS])


def _lines(works: Sequence[Work]) -> tuple[Line, ...]:
    groups = dearest_groups(works, lambda work: work.place.location)
    lines = [Line(at, total_ms(group)) for group in groups if (at := group[0].place.location)]
    return tuple(lines[:_MOST_OF_OTHERS])


def _lines_known(trace: Trace) -> Literal["exact", "function", "none"]:
    kinds = {event.kind for event in trace.host}
    if Kind.LINE in kinds:
        return "exact"
    return "function" if Kind.FRAME in kinds else "none"

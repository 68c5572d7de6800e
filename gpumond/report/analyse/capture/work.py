"""The pieces of work that a trace's time is made of, and their sums by operator."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from gpumond.model.captures import Operator, WorkClass
from gpumond.report.analyse.capture.classes import class_of, precision_of, short_name
from gpumond.report.analyse.capture.flops import flops_of
from gpumond.report.analyse.capture.peaks import peak_tflops
from gpumond.report.analyse.capture.stacks import Call, Launch, Place, Stacks
from gpumond.report.read.traces import NO_INPUTS, GpuEvent, Inputs

PRODUCT_CLASSES = ("matmul", "convolution", "attention")

_OPERATOR = re.compile(r"\w+::[\w.]+")
_MOST_SHAPES = 3
_Key = TypeVar("_Key", bound=Hashable)


@dataclass(slots=True, eq=False)
class Work:
    """A kernel or copy on the GPU or, in a trace without any, an operator's own time."""

    us: float
    stream: Hashable
    kernel: str  # empty on the CPU
    call: Call | None
    place: Place
    work_class: WorkClass
    flops: float = 0.0  # of its whole call, if it is that call's longest piece

    @property
    def name(self) -> str:
        return self.call.event.name if self.call else short_name(self.kernel)

    @property
    def inputs(self) -> Inputs:
        return self.call.event.inputs if self.call else NO_INPUTS

    @property
    def precision(self) -> str | None:
        return precision_of(self.kernel, self.inputs.dtype)


def gpu_work(events: Sequence[GpuEvent], stacks: Stacks) -> list[Work]:
    launches = {launch.event.link: launch for launch in stacks.launches}
    calls = {call.event.link: call for call in stacks.calls}
    launches.pop(None, None)
    calls.pop(None, None)
    works = []
    for event in events:
        launch = launches.get(event.correlation)
        call, place = (launch.call, launch.place) if launch else (None, Place())
        # Old traces give the correlation as the external id, which then links to nothing.
        if call is None and event.external_id != event.correlation and event.external_id in calls:
            call = calls[event.external_id]
            place = call.place
        if call and (is_graph_launch(launch) or not _names_the_kernel(call, event.name)):
            call = None
        work_class = class_of(call.event.name if call else None, event.name)
        stream = event.device, event.stream
        works.append(Work(event.end - event.start, stream, event.name, call, place, work_class))
    return _with_flops(works)


def cpu_work(stacks: Stacks) -> list[Work]:
    works = []
    for call in stacks.calls:
        thread, work_class = call.event.thread, class_of(call.event.name, None)
        works.append(Work(max(call.self_us, 0.0), thread, "", call, call.place, work_class))
    return _with_flops(works)


def is_graph_launch(launch: Launch | None) -> bool:
    return launch is not None and "GraphLaunch" in launch.event.name


def _names_the_kernel(call: Call, kernel: str) -> bool:
    """A kernel that is launched straight from a compiled region or a node has no operator."""
    name = call.event.name
    return name == kernel or _OPERATOR.fullmatch(name) is not None


def _with_flops(works: list[Work]) -> list[Work]:
    for counted, pieces in grouped(works, lambda work: work.call and work.call.counted).items():
        if counted:
            longest = max(pieces, key=lambda work: work.us)
            longest.flops = flops_of(counted.event.name, counted.event.inputs) or 0.0
    return works


def grouped(works: Iterable[Work], key: Callable[[Work], _Key]) -> dict[_Key, list[Work]]:
    groups = defaultdict(list)
    for work in works:
        groups[key(work)].append(work)
    return groups


def dearest_groups(works: Iterable[Work], key: Callable[[Work], Hashable]) -> list[list[Work]]:
    return sorted(grouped(works, key).values(), key=total_ms, reverse=True)


def total_ms(works: Iterable[Work]) -> float:
    return sum(work.us for work in works) / 1e3


def operator_key(work: Work) -> Hashable:
    """Where the trace has no stacks, only shapes tell one layer's products from another's."""
    place, inputs = work.place, work.inputs
    shapes = inputs.shapes if work.work_class in PRODUCT_CLASSES and not place.location else ()
    return work.name, place.location, place.module, place.is_backward, inputs.dtype, shapes


def as_operator(works: Sequence[Work], card: str | None) -> Operator:
    """Sums up work that has one `operator_key`."""
    typical = max(dearest_groups(works, lambda work: work.inputs.shapes)[0], key=lambda w: w.us)
    ms, flops = total_ms(works), sum(work.flops for work in works)
    tflops = flops / ms / 1e9 if flops and ms else None
    return Operator(
        name=typical.name,
        location=typical.place.location,
        module=typical.place.module,
        backward=typical.place.is_backward,
        work_class=typical.work_class,
        dtype=typical.inputs.dtype,
        shapes=tuple(filter(None, typical.inputs.shapes))[:_MOST_SHAPES],
        calls=len({work.call or work for work in works}),
        self_ms=ms,
        tflops=tflops,
        peak_tflops=peak_tflops(card, typical.precision) if tflops else None,
        longest_ms=max(work.us for work in works) / 1e3,
    )

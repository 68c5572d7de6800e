"""Playing the host's events back in order, to learn from where each operator was called."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gpumond.model.captures import PROFILER_OVERHEAD
from gpumond.model.locations import Location
from gpumond.model.trace_marks import LINE_PREFIX, STEP_PREFIX
from gpumond.report.analyse.capture.classes import class_of
from gpumond.report.analyse.capture.flops import flops_of
from gpumond.report.analyse.capture.frames import frame_named, location_named
from gpumond.report.read.traces import HostEvent, Kind

_COMPILED = ("Torch-Compiled Region", "CompiledFunction")
_BACKWARD_PREFIX = "autograd::engine::evaluate_function: "
_PROFILER_WORK = ("Activity Buffer Request", "Buffer Flush")
_NEVER = float("-inf")


class Place(NamedTuple):
    location: Location | None = None
    module: str | None = None
    is_backward: bool = False
    is_compiled: bool = False


@dataclass(slots=True, eq=False)
class Call:
    """One call of an operator."""

    event: HostEvent
    place: Place
    called_as: str  # the outermost of torch's operators around it
    self_us: float
    counted: "Call | None" = None  # itself or the caller whose FLOPs it computes


class Launch(NamedTuple):
    """A call of CUDA's runtime or driver."""

    event: HostEvent
    call: Call | None
    place: Place


class Probe(NamedTuple):
    """The question what a thread was doing at some time."""

    time: float
    thread: int


class Doing(NamedTuple):
    call: str
    location: Location | None


class _Frame(NamedTuple):
    """An open Python call, with what it and its callers tell."""

    end: float
    location: Location | None = None
    modules: tuple[str, ...] = ()
    entered: float = _NEVER  # when the innermost module or function of the user's began
    called: str | None = None  # what that one has called


_NO_FRAME = _Frame(_NEVER)


@dataclass
class _Thread:
    calls: list[Call] = field(default_factory=list)
    frames: list[_Frame] = field(default_factory=list)
    annotations: list[HostEvent] = field(default_factory=list)
    runtime: HostEvent | None = None
    mark: HostEvent | None = None
    forward_places: dict[int, Place] = field(default_factory=dict)  # by sequence number

    def move_to(self, start: float, end: float) -> None:
        """Old traces count whole µs, so an event of no length may lie at its caller's very end."""
        calls, frames, annotations = self.calls, self.frames, self.annotations
        while calls and calls[-1].event.end <= start and calls[-1].event.end < end:
            calls.pop()
        while frames and frames[-1].end <= start:
            frames.pop()
        while annotations and annotations[-1].end <= start:
            annotations.pop()

    @property
    def frame(self) -> _Frame:
        return self.frames[-1] if self.frames else _NO_FRAME

    @property
    def annotation(self) -> HostEvent | None:
        return self.annotations[-1] if self.annotations else None

    def enter(self, event: HostEvent) -> None:
        frame, outer = frame_named(event.name), self.frame
        location, modules, entered, called = outer[1:]
        if frame.own:
            location, entered, called = frame.own, event.start, None
        elif frame.module:
            modules, entered, called = (*modules[-1:], frame.module), event.start, None
        elif called is None:
            called = frame.title
        self.frames.append(_Frame(event.end, location, modules, entered, called))

    def place(self) -> Place:
        """Within an operator it is the operator's, unless that has called the program back."""
        frame = self.frame
        location, entered = frame.location, frame.entered
        if self.mark:
            location = location_named(self.mark.name.removeprefix(LINE_PREFIX))
            entered = max(entered, self.mark.start)
        if not self.calls:
            module = "/".join(frame.modules) or None
            if not (location or module) and self.annotation:
                module = self.annotation.name
            return Place(location, module)
        caller = self.calls[-1]
        if caller.place.is_compiled or caller.event.start >= entered:
            return caller.place
        module = "/".join(frame.modules) or caller.place.module
        return Place(location or caller.place.location, module, caller.place.is_backward)

    def activity(self, time: float) -> str | None:
        """The call that a reader of the program would know it by."""
        if self.calls and self.calls[-1].event.start >= self.frame.entered:
            return self.calls[-1].called_as.removeprefix(_BACKWARD_PREFIX)
        line_began = max(self.frame.entered, self.mark.start if self.mark else _NEVER)
        if self.annotation and self.annotation.start >= line_began:
            return self.annotation.name
        if self.frame.called:
            return self.frame.called
        if self.runtime and self.runtime.end > time:
            return self.runtime.name
        return None


class Stacks:
    """The calls and launches of a trace, each with its place, and the answers to some probes."""

    def __init__(self, events: Sequence[HostEvent], probes: Iterable[Probe]) -> None:
        self.calls: list[Call] = []
        self.launches: list[Launch] = []
        self.answers: dict[Probe, Doing] = {}
        self._threads: dict[int, _Thread] = defaultdict(_Thread)
        self._forward_threads = _forward_threads(events)
        self._main = _main_thread(events)
        self._overhead_ends = _NEVER
        waiting = sorted(probes, reverse=True)
        for event in sorted(events, key=lambda each: (each.start, -each.end, each.kind)):
            while waiting and waiting[-1].time < event.start:
                self._answer(waiting.pop())
            self._play(event)
        while waiting:
            self._answer(waiting.pop())

    def _play(self, event: HostEvent) -> None:
        thread = self._threads[event.thread]
        thread.move_to(event.start, event.end)
        if event.kind is Kind.FRAME:
            thread.enter(event)
        elif event.kind is Kind.OPERATOR:
            self._call(thread, event)
        elif event.kind is Kind.RUNTIME:
            thread.runtime = event
            call = thread.calls[-1] if thread.calls else None
            self.launches.append(Launch(event, call, thread.place()))
        elif event.kind is Kind.LINE:
            thread.mark = event
        elif event.kind is Kind.ANNOTATION and not event.name.startswith(STEP_PREFIX):
            thread.annotations.append(event)
        elif event.name in _PROFILER_WORK:
            self._overhead_ends = max(self._overhead_ends, event.end)

    def _call(self, thread: _Thread, event: HostEvent) -> None:
        place = thread.place()
        if event.forward_thread or event.name.startswith(_BACKWARD_PREFIX):
            place = self._backward_place(event, place)
        if event.name.startswith(_COMPILED):
            place = place._replace(is_compiled=True)
        if event.sequence is not None and not event.forward_thread:
            # Operators that make no node show the next number too. The last one has made it.
            thread.forward_places[event.sequence] = place
        call = Call(event, place, event.name, event.end - event.start)
        if thread.calls:
            _join(call, thread.calls[-1])
        if call.counted is None and flops_of(event.name, event.inputs):
            call.counted = call
        thread.calls.append(call)
        self.calls.append(call)

    def _backward_place(self, event: HostEvent, here: Place) -> Place:
        """That of its forward or, if it has none in the trace, that of the call of backward()."""
        place = None
        if event.sequence is not None and event.forward_thread:
            forward = self._threads[self._forward_threads[event.forward_thread]]
            place = forward.forward_places.get(event.sequence)
        if place is None and here.location is None:
            place = self._main_at(event.start).place()
        return (place or here)._replace(is_backward=True)

    def _main_at(self, time: float) -> _Thread:
        thread = self._threads[self._main]
        thread.move_to(time, time)
        return thread

    def _answer(self, probe: Probe) -> None:
        """Autograd's thread has nothing to do until the program calls backward()."""
        if probe.time < self._overhead_ends:
            self.answers[probe] = Doing(PROFILER_OVERHEAD, None)
            return
        thread = self._threads[probe.thread]
        thread.move_to(probe.time, probe.time)
        if not thread.calls and thread.place().location is None:
            thread = self._main_at(probe.time)
        activity = thread.activity(probe.time) or "Python code"
        self.answers[probe] = Doing(activity, thread.place().location)


def _join(call: Call, caller: Call) -> None:
    event = call.event
    caller.self_us -= min(event.end, caller.event.end) - event.start
    if caller.called_as.startswith("aten::"):
        call.called_as = caller.called_as
    if class_of(event.name, None) == class_of(caller.event.name, None):
        call.counted = caller.counted


def _forward_threads(events: Sequence[HostEvent]) -> dict[int, int]:
    """Autograd numbers threads in its own way. Their sequence numbers tell which is which."""
    made: dict[int, set[int]] = defaultdict(set)
    used: dict[int, set[int]] = defaultdict(set)
    for event in events:
        if event.sequence is not None and event.forward_thread:
            used[event.forward_thread].add(event.sequence)
        elif event.sequence is not None:
            made[event.thread].add(event.sequence)

    def best_match(numbers: set[int]) -> int:
        likeness = {key: len(numbers & own) / len(numbers | own) for key, own in made.items()}
        return max(likeness, key=likeness.__getitem__, default=0)

    return {number: best_match(numbers) for number, numbers in used.items()}


def _main_thread(events: Sequence[HostEvent]) -> int:
    """The one that runs the loop: it marks the steps, or else it calls the first operator."""
    marking = (e for e in events if e.kind is Kind.LINE or e.name.startswith(STEP_PREFIX))
    operators = (event for event in events if event.kind is Kind.OPERATOR)
    event = next(marking, None) or min(operators, key=lambda each: each.start, default=None)
    return event.thread if event else 0

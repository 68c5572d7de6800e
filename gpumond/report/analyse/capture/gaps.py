"""When nothing ran, and what the host was doing then."""

import bisect
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

from gpumond.model.captures import PROFILER_OVERHEAD, Gap
from gpumond.report.analyse.capture.stacks import Doing, Launch, Probe, Stacks
from gpumond.report.read.traces import HostEvent, Kind, Trace

_QUEUED = "(the next kernel was already queued)"
_UNKNOWN = "(the launch is not in the trace)"
_PROBE_EVERY_US = 50.0
_MOST_PROBES = 32


class Span(Protocol):
    @property
    def start(self) -> float: ...
    @property
    def end(self) -> float: ...


class Pause(NamedTuple):
    """One stretch of idle time."""

    start: float
    end: float
    thread: int | None  # the one whose call ended it, if it was that which was waited for
    is_queued: bool = False

    def probes(self) -> list[Probe]:
        """Evenly spread. Each stands for an equal part of the pause."""
        if self.thread is None:
            return []
        count = min(math.ceil((self.end - self.start) / _PROBE_EVERY_US), _MOST_PROBES)
        part = (self.end - self.start) / count
        return [Probe(self.start + (index + 0.5) * part, self.thread) for index in range(count)]


def covered_ms(spans: Iterable[Span]) -> float:
    """The time in which at least one of them ran. They come in the order of their starts."""
    total, reached = 0.0, -math.inf
    for span in spans:
        if span.end > reached:
            total += span.end - max(span.start, reached)
            reached = span.end
    return total / 1e3


def operators_of(trace: Trace) -> list[HostEvent]:
    operators = (event for event in trace.host if event.kind is Kind.OPERATOR)
    return sorted(operators, key=lambda event: event.start)


def find_pauses(trace: Trace, steps: Sequence[HostEvent]) -> list[Pause]:
    """From the start of the first step to the end of the last, or of the work."""
    work = trace.gpu or operators_of(trace)
    breaks = _breaks(work, min(each.start for each in [work[0], *steps]))
    launches = {event.link: event for event in trace.host if event.kind is Kind.RUNTIME}
    launches.pop(None, None)
    pauses = []
    for start, index in breaks:
        following = work[index]
        call = (
            following if isinstance(following, HostEvent) else launches.get(following.correlation)
        )
        if call is None or call.end <= start:
            pauses.append(Pause(start, following.start, None, is_queued=call is not None))
        else:
            pauses.append(Pause(start, following.start, call.thread))
    last_step = max(steps, key=lambda step: step.end, default=None)
    if last_step and last_step.end > (ended := max(each.end for each in work)):
        pauses.append(Pause(ended, last_step.end, last_step.thread))
    return pauses


def _breaks(spans: Sequence[Span], reached: float) -> Iterator[tuple[float, int]]:
    """When all had ended, and the index of the one that began next."""
    for index, span in enumerate(spans):
        if span.start > reached:
            yield reached, index
        reached = max(reached, span.end)


def explained(pauses: Iterable[Pause], stacks: Stacks) -> list[Gap]:
    """The idle time by the host's call, the longest first."""
    syncs = [launch for launch in stacks.launches if "Synchronize" in launch.event.name]
    syncs.sort(key=lambda launch: launch.event.end)
    parts_us: dict[tuple[Doing, str | None], list[float]] = defaultdict(list)
    for pause in pauses:
        length = pause.end - pause.start
        doings = [stacks.answers[probe] for probe in pause.probes()]
        sync = _sync_before(pause, syncs) if doings else None
        doings = doings or [Doing(_QUEUED if pause.is_queued else _UNKNOWN, None)]
        for doing in dict.fromkeys(doings):
            key = doing, None if doing.call == PROFILER_OVERHEAD else sync
            parts_us[key].append(length * doings.count(doing) / len(doings))
    gaps = [
        Gap(doing.call, doing.location, sync, sum(us) / 1e3, len(us), max(us) / 1e3)
        for (doing, sync), us in parts_us.items()
    ]
    return sorted(gaps, key=lambda gap: gap.ms, reverse=True)


def _sync_before(pause: Pause, syncs: Sequence[Launch]) -> str | None:
    """The call that was waiting for the GPU when the pause began."""
    index = bisect.bisect_left(syncs, pause.start, key=lambda launch: launch.event.end)
    if index == len(syncs):
        return None
    sync = syncs[index]
    if sync.event.end > pause.end:
        return None
    name = sync.call.called_as if sync.call else sync.event.name
    return f"{name} at {sync.place.location}" if sync.place.location else name

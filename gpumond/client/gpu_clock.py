"""Reading finished events, and placing them on the host's clock. For the resolver's thread."""

import math
from time import perf_counter
from typing import Any, NamedTuple

from gpumond.client import driver
from gpumond.client.events import Event, stopwatch
from gpumond.client.gpus import Gpu, Lane
from gpumond.client.spans import Span

# The clocks drift apart by 3 µs a second, and an elapsed time is a float32.
_RENEW_AFTER_S = 2.0
_DISTRUST_AFTER_S = 60.0
_GOOD_WITHIN_S = 100e-6
_USABLE_WITHIN_S = 500e-6
_TRIES = 3

own_streams: dict[int, Any] = {}
"""An otherwise idle stream for each device, shared by all timers."""


class _Anchor(NamedTuple):
    """An event that the GPU reached within `doubt_s` after a known time."""

    event: Event
    host_time: float
    doubt_s: float


class GpuClock:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._between = stopwatch()
        self._anchor: _Anchor | None = None
        self._tried_at = -math.inf

    def read(self, unread: list[Span], *, with_lag: bool) -> None:
        """Give each span that the GPU has finished its times, and free its events."""
        gpu = self._gpu
        if not unread:
            return
        with gpu.calls.cuda.device(gpu.index):  # or the driver opens a context on GPU 0
            self._read(unread, self._fresh_anchor() if with_lag else None)

    def _read(self, spans: list[Span], anchor: _Anchor | None) -> None:
        behind: set[Lane | None] = set()
        free, between = self._gpu.idle_events.extend, self._between
        for span in spans:
            start, end = span.start_event, span.end_event
            if span.lane in behind or (whole_ms := between(start, end)) is None:
                behind.add(span.lane)
                continue
            span.gpu_ms = whole_ms - span.gpu_away_ms if whole_ms > span.gpu_away_ms else 0.0
            if anchor is not None and (since_ms := between(anchor.event, end)) is not None:
                lag_ms = since_ms + (anchor.host_time - span.ended) * 1e3
                span.lag_ms = lag_ms if lag_ms > 0 else 0.0
            for outer in span.interrupts:
                outer.gpu_away_ms += span.gpu_ms
            span.start_event = span.end_event = None
            free((start, end))

    def _fresh_anchor(self) -> _Anchor | None:
        now = perf_counter()
        if self._anchor is None or now - self._tried_at > _RENEW_AFTER_S:
            self._tried_at = now
            self._anchor = self._new_anchor() or self._anchor
        trusted = self._anchor is not None and now - self._anchor.host_time < _DISTRUST_AFTER_S
        return self._anchor if trusted else None

    def _new_anchor(self) -> _Anchor | None:
        """The best of a few tries: a busy GIL or a shared hardware queue can spoil one."""
        stream = self._own_stream()
        best = None
        for _ in range(0 if stream is None else _TRIES):
            anchor = self._try_anchor(stream)
            if anchor.doubt_s < (best.doubt_s if best else _USABLE_WITHIN_S):
                best = anchor
            if anchor.doubt_s < _GOOD_WITHIN_S:
                break
        return best

    def _try_anchor(self, stream: Any) -> _Anchor:
        event = Event(self._gpu.calls.new_event(), stream)
        began = perf_counter()
        event.original.record(stream)  # anew, since making it took time
        while not event.original.query() and perf_counter() - began < _USABLE_WITHIN_S:
            pass
        return _Anchor(event, began, perf_counter() - began)

    def _own_stream(self) -> Any:
        index = self._gpu.index
        if index not in own_streams and (handle := driver.new_stream(index)):
            own_streams[index] = self._gpu.calls.cuda.ExternalStream(handle, device=index)
        return own_streams.get(index)

"""Reading when the GPU reached events, on its own clock and the host's. For our own thread."""

import ctypes
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from gpumond.client.cuda.streams import Device, Event

SAME_EVENT: Any = object()
"""In place of an event: nothing was launched since the stream's last one, which serves again."""

# The clocks drift apart by 3 µs a second, and an elapsed time is a float32.
_RENEW_AFTER_S = 2.0
_DISTRUST_AFTER_S = 60.0
_GOOD_WITHIN_S = 100e-6
_USABLE_WITHIN_S = 500e-6
_TRIES = 3


class Anchor(NamedTuple):
    """An event that the GPU reached within `error_s` after a known time on the host."""

    event: Event
    host_time: float
    error_s: float


class Anchors:
    """Keeps a recent anchor for one device, by recording events on an idle stream."""

    def __init__(self, device: Device, clock: Callable[[], float]) -> None:
        self._device = device
        self._clock = clock
        self._latest: Anchor | None = None
        self._tried_at = -math.inf

    def recent(self) -> Anchor | None:
        now = self._clock()
        if self._latest is None or now - self._tried_at > _RENEW_AFTER_S:
            self._tried_at = now
            self._latest = self._best_of_a_few() or self._latest
        if self._latest is not None and now - self._latest.host_time < _DISTRUST_AFTER_S:
            return self._latest
        return None

    def _best_of_a_few(self) -> Anchor | None:
        """A busy GIL or a shared hardware queue can spoil a try."""
        stream = self._device.api.idle_stream(self._device.index)
        if stream is None:
            return None
        best, least_error_s = None, _USABLE_WITHIN_S
        for _ in range(_TRIES):
            anchor = self._try(stream)
            if anchor.error_s < least_error_s:
                best, least_error_s = anchor, anchor.error_s
            if anchor.error_s < _GOOD_WITHIN_S:
                break
        return best

    def _try(self, stream: Any) -> Anchor:
        event = Event(self._device.api.new_event(), stream)
        began = self._clock()
        event.torch_event.record(stream)  # anew, since making it took time
        while not event.torch_event.query() and self._clock() - began < _USABLE_WITHIN_S:
            pass
        return Anchor(event, began, self._clock() - began)


class StreamClock:
    """Gives one stream's events their times, in ms since its first, and frees them.

    Each event is measured from the one before: one call to the driver, with no loss to float32.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self._last_event: Event | None = None
        self._last_event_ms = 0.0
        self._last_mark_ms: float | None = None

    def read(self, events: Iterable[Event | None]) -> list[float | None]:
        """The times of as many of `events` as the GPU has reached. A missing event has none."""
        elapsed_time, free = self._device.api.driver.elapsed_time, self._device.free_events.append
        elapsed = ctypes.c_float()
        elapsed_pointer = ctypes.byref(elapsed)
        times_ms = []
        for event in events:
            if event is None:
                self._last_mark_ms = None
            elif event is not SAME_EVENT:
                last = self._last_event or event
                if elapsed_time(elapsed_pointer, last, event) == 0:
                    self._last_event_ms += elapsed.value
                elif (gap_ms := last.ms_until(event)) is not None:
                    self._last_event_ms += gap_ms
                else:
                    break
                if last is not event:
                    free(last)
                self._last_event, self._last_mark_ms = event, self._last_event_ms
            times_ms.append(self._last_mark_ms)
        return times_ms

    def skip(self, events: Iterable[Event | None]) -> None:
        """Free events unread. One may be recorded again while it is pending."""
        self._device.free_events += [e for e in events if e is not None and e is not SAME_EVENT]
        self._last_mark_ms = None

    def origin(self, anchor: Anchor) -> float | None:
        """The host's time when this clock stood at 0."""
        since_ms = self._last_event and anchor.event.ms_until(self._last_event)
        if not isinstance(since_ms, float):
            return None
        return anchor.host_time + (since_ms - self._last_event_ms) / 1e3

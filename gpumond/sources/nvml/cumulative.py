"""Reads that cover all the time since the read before them: GPM, sample buffers and counters."""

import ctypes
import functools
import math
import struct
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import pynvml

from gpumond.sources.aggregation import Values
from gpumond.sources.nvml.calls import NOT_SUPPORTED, Handle, or_empty
from gpumond.sources.schedule import SHORTEST_SPAN_S, now

_BUFFER_SLACK_US = 250_000
_BUFFER_SAMPLES = 1024  # drivers keep about 120 samples
_SAMPLE = struct.Struct("=QI4x")  # nvmlSample_t, where its value is an unsigned int
_UNSIGNED_INT = 1


class OverrunError(Exception):
    """A buffer was read too late: the driver has overwritten values that we had not seen."""


class Gpm:
    """The performance counters of Hopper and later, as means between two snapshots."""

    def __init__(
        self, handle: Handle, tags_by_metric_id: Mapping[int, str], gpu_instance: int | None = None
    ) -> None:
        self._handle = handle  # the card's, for an instance too
        self._gpu_instance = gpu_instance
        self._tags = tags_by_metric_id
        self._request: Any = None
        self._snapshots: list[Any] = []
        self._taken_s: float | None = None

    def __call__(self) -> Values:
        if self._request is None:
            self._prepare()
        before_s, self._taken_s = self._taken_s, None
        self._snapshots.reverse()
        if self._gpu_instance is None:
            pynvml.nvmlGpmSampleGet(self._handle, self._snapshots[1])
        else:
            pynvml.nvmlGpmMigSampleGet(self._handle, self._gpu_instance, self._snapshots[1])
        self._taken_s = now()
        if before_s is None or self._taken_s - before_s < SHORTEST_SPAN_S:
            return []
        self._request.sample1, self._request.sample2 = self._snapshots
        pynvml.nvmlGpmMetricsGet(self._request)
        results = zip(self._tags.values(), self._request.metrics, strict=False)
        return [(tag, _within_rounding(tag, r.value)) for tag, r in results if not r.nvmlReturn]

    def _prepare(self) -> None:
        if not pynvml.nvmlGpmQueryDeviceSupport(self._handle).isSupportedDevice:
            raise pynvml.NVMLError(NOT_SUPPORTED)
        while len(self._snapshots) < 2:
            self._snapshots.append(pynvml.nvmlGpmSampleAlloc())
            weakref.finalize(self, pynvml.nvmlGpmSampleFree, self._snapshots[-1])
        request = pynvml.c_nvmlGpmMetricsGet_t()
        request.version = pynvml.NVML_GPM_METRICS_GET_VERSION
        request.numMetrics = len(self._tags)
        for metric, metric_id in zip(request.metrics, self._tags, strict=False):
            metric.metricId = metric_id
        self._request = request


class SampleBuffer:
    """A buffer of values that the driver samples by itself. A call gives the new ones."""

    def __init__(self, handle: Handle, kind: int, tag: str, scale: float = 1.0) -> None:
        self._handle = handle
        self._kind = kind
        self._tag = tag
        self._scale = scale
        self._cursor_us = 0  # from the epoch or from boot, depending on the driver
        self._called_s = now()
        self._buffer = ctypes.create_string_buffer(_BUFFER_SAMPLES * _SAMPLE.size)

    def __call__(self) -> Values:
        before_s, self._called_s = self._called_s, now()
        samples = or_empty(self._fetch)
        newest_us = max(samples)[0] if samples else 0
        cursor_us = self._cursor_us or newest_us - (self._called_s - before_s) * 1e6
        # With nothing new the driver's clock may have been set back, so the cursor is dropped.
        self._cursor_us = newest_us if newest_us > cursor_us else 0
        fresh = [sample for sample in samples if sample[0] > cursor_us]
        if len(fresh) > 1:
            oldest_us = min(fresh)[0]
            spacing_us = (newest_us - oldest_us) / (len(fresh) - 1)
            if oldest_us - cursor_us > 2 * spacing_us + _BUFFER_SLACK_US:
                raise OverrunError
        return [(self._tag, value * self._scale) for _, value in fresh]

    def _fetch(self) -> list[tuple[int, int]]:
        """Not through the binding, which asks for the size each time and is slow to unpack."""
        value_type, count = ctypes.c_uint(), ctypes.c_uint(_BUFFER_SAMPLES)
        cursor_us = ctypes.c_ulonglong(self._cursor_us)
        outputs = ctypes.byref(value_type), ctypes.byref(count), self._buffer
        if code := _library().nvmlDeviceGetSamples(self._handle, self._kind, cursor_us, *outputs):
            raise pynvml.NVMLError(code)
        if value_type.value != _UNSIGNED_INT:
            raise pynvml.NVMLError(NOT_SUPPORTED)
        return list(_SAMPLE.iter_unpack(self._buffer.raw[: count.value * _SAMPLE.size]))


class Rate:
    """A counter's rate since the last call. A counter that fell was reset, and gives none."""

    def __init__(
        self, read: Callable[[], float], tag: str, scale: float, shortest_s: float = SHORTEST_SPAN_S
    ) -> None:
        self._shortest_s = shortest_s
        self._read = read
        self._tag = tag
        self._scale = scale
        self._last = (math.inf, 0.0)

    def __call__(self) -> Values:
        count, moment_s = self._read(), now()
        (count_before, before_s), self._last = self._last, (count, moment_s)
        if count < count_before or moment_s - before_s < self._shortest_s:
            return []
        return [(self._tag, self._scale * (count - count_before) / (moment_s - before_s))]


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libnvidia-ml.so.1")  # the one that the binding has loaded


def _within_rounding(tag: str, value: float) -> float:
    """GPM divides counters that are read moments apart, so a full GPU can read 100.02%."""
    return 100.0 if tag.startswith("utilization") and 100 < value < 101 else value

"""Timing one function, many times over."""

import contextlib
import functools
import math
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import IO, Any

from gpumond.client.cuda.streams import HOST, Place, Stream, Streams, device_index
from gpumond.client.cuda.torch_calls import distributed_rank, loaded_torch
from gpumond.client.output import tables
from gpumond.client.profile import benchmark_display
from gpumond.client.settings import require_count
from gpumond.client.system import SYSTEM
from gpumond.model.errors import SettingError
from gpumond.model.printing.text import printable

_MAX_REPEATS = 10_000
_WARMUP_SHARE = 0.25  # of the time budget
_TRIMMED_SHARE = 0.1  # at each end
_FLUSH_BYTES = 256 << 20  # several times the largest L2 cache


@dataclass(frozen=True)
class Spread:
    """Milliseconds over the repeats. A single repeat has no `std` or `iqr`."""

    median: float
    trimmed_mean: float
    mean: float
    min: float
    max: float
    std: float | None
    iqr: float | None
    times: tuple[float, ...] = field(repr=False)


@dataclass(frozen=True)
class Benchmark:
    label: str
    repeats: int
    gpu_ms: Spread | None
    host_ms: Spread
    extra: Mapping[str, object]
    value: Any = field(repr=False, compare=False)  # what the last call returned

    def __repr__(self) -> str:
        return benchmark_display.as_text(self)

    def _repr_html_(self) -> str:
        return benchmark_display.as_html(self)


def spread_of(times_ms: Sequence[float]) -> Spread:
    ordered, cut = sorted(times_ms), int(len(times_ms) * _TRIMMED_SHARE)
    quartiles = statistics.quantiles(ordered, method="inclusive") if len(ordered) > 1 else None
    return Spread(
        median=statistics.median(ordered),
        trimmed_mean=statistics.fmean(ordered[cut : len(ordered) - cut]),
        mean=statistics.fmean(ordered),
        min=ordered[0],
        max=ordered[-1],
        std=statistics.stdev(ordered) if quartiles else None,
        iqr=quartiles[2] - quartiles[0] if quartiles else None,
        times=tuple(times_ms),
    )


class _Trial:
    """Calls follow one another without waiting, so that the GPU does not idle between them."""

    def __init__(
        self, call: Callable[[], Any], device: int | None, flush_l2: bool, barrier: bool
    ) -> None:
        self.value: Any = None
        self._call = call
        self._place = Place(device)
        self._flush_l2 = flush_l2
        self._barrier = barrier
        self._streams = Streams()
        self._cache: Any = None

    def run(self, repeats: int) -> tuple[list[float], list[float]]:
        """Each call's host time and, if there is a GPU, its GPU time."""
        stream = self._find_stream()
        if stream is not None:
            events = [stream.record() for _ in range(2 * repeats)]  # making one takes microseconds
            stream.device.free_events.extend(filter(None, events))
        host_ms, pairs = [], []
        for _ in range(repeats):
            self.value = None
            self._prepare(stream)
            start, began = stream and stream.record(), perf_counter()
            self.value = self._call()
            host_ms.append((perf_counter() - began) * 1e3)
            pairs.append((start, stream and stream.record()))
        _synchronize(stream or self._find_stream())
        gpu_ms = (start.ms_until(end) for start, end in pairs if start and end)
        return host_ms, [ms for ms in gpu_ms if ms is not None]

    def _find_stream(self) -> Stream | None:
        api = SYSTEM.find_cuda()
        return None if api is None else self._streams.find(api, self._place)

    def calls_in(self, seconds: float, calls: int) -> int:
        """How many calls fit, going by `calls` of them. All ranks get the same answer."""
        began = perf_counter()
        self.run(calls)
        fitting = [int(seconds * calls / max(perf_counter() - began, 1e-9))]
        if self._barrier:
            distributed = loaded_torch().distributed
            own, fitting = fitting[0], fitting * distributed.get_world_size()
            distributed.all_gather_object(fitting, own)
        return max(1, min(*fitting, _MAX_REPEATS))

    def _prepare(self, stream: Stream | None) -> None:
        torch = loaded_torch()
        if self._barrier:
            _synchronize(stream)
            torch.distributed.barrier()
        if self._flush_l2 and stream is not None:
            if self._cache is None:
                place = f"cuda:{stream.device.index}"
                self._cache = torch.empty(_FLUSH_BYTES // 4, dtype=torch.int32, device=place)
            self._cache.zero_()


def _synchronize(stream: Stream | None) -> None:
    if stream is not None:
        stream.device.api.torch_cuda.synchronize(stream.device.index)


def benchmark(
    fn: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    label: str | None = None,
    warmup: int | None = None,
    repeats: int | None = None,
    budget_s: float = 0.5,
    device: object = None,
    flush_l2: bool = False,
    barrier: bool = False,
    extra: Mapping[str, object] | None = None,
) -> Benchmark:
    """Time `fn(*args, **kwargs)`. Counts that are not given are chosen to fill `budget_s`.

    With `warmup=0, repeats=1` it makes a single timed call.
    """
    _check(args, warmup, repeats, budget_s, barrier)
    index = device_index(device)
    trial = _Trial(functools.partial(fn, *args, **(kwargs or {})), index, flush_l2, barrier)
    with _current_device(index):
        trial.run(1 if warmup is None else warmup)  # the first call compiles and allocates
        calls = 1 if warmup is not None else trial.calls_in(budget_s * _WARMUP_SHARE, 1)
        if warmup is None or repeats is None:
            fitting = trial.calls_in(budget_s, calls)
            repeats = repeats or fitting
        host_ms, gpu_ms = trial.run(repeats)
    return Benchmark(
        label=label or str(getattr(fn, "__name__", type(fn).__name__)),
        repeats=repeats,
        gpu_ms=spread_of(gpu_ms) if gpu_ms else None,
        host_ms=spread_of(host_ms),
        extra=dict(extra or {}),
        value=trial.value,
    )


def _check(
    args: object, warmup: int | None, repeats: int | None, budget_s: float, barrier: bool
) -> None:
    if not isinstance(args, tuple | list):
        raise SettingError(f"args is a {type(args).__name__}. Give a tuple, such as (x,).")
    require_count("warmup", 0 if warmup is None else warmup, 0)
    require_count("repeats", 1 if repeats is None else repeats, 1)
    if not isinstance(budget_s, int | float) or not 0 < budget_s < math.inf:
        raise SettingError(f"budget_s={budget_s!r} cannot be used. Give seconds above 0.")
    if barrier and distributed_rank() is None:
        raise SettingError("barrier=True needs torch.distributed. Initialise it first.")


def _current_device(index: int | None) -> contextlib.AbstractContextManager[Any]:
    """Make a GPU that was asked for the current one, so that `fn` computes there by default."""
    if index is None or index == HOST:
        return contextlib.nullcontext()
    torch = loaded_torch()
    if torch is None or index >= torch.cuda.device_count():
        raise SettingError(f"There is no CUDA device {index} to benchmark on. Change device=.")
    return torch.cuda.device(index)  # type: ignore[no-any-return]


def print_benchmarks(
    results: Iterable[Benchmark], unit: tables.Unit = "auto", file: IO[str] | None = None
) -> None:
    """A row for each result, with its `extra` columns. Figures are the GPU's where there is one."""
    results = list(results)
    medians = [(result.gpu_ms or result.host_ms).median for result in results]
    extras = list(dict.fromkeys(name for result in results for name in result.extra))
    figures = ("median", "trimmed_mean", "iqr", "min", "max")
    names = [printable(str(name)) for name in extras]
    rows = [["benchmark", *names, "repeats", "clock", "unit", *figures, "host median"]]
    for result, median in zip(results, medians, strict=True):
        own = tables.choose_unit(unit, [median] if unit == "row" else medians)
        times = [getattr(result.gpu_ms or result.host_ms, name) for name in figures]
        times.append(result.gpu_ms and result.host_ms.median)
        cells = [result.label, *(result.extra.get(name, "") for name in extras), result.repeats]
        cells += ["GPU" if result.gpu_ms else "host", own]
        rows.append([*(printable(str(c)) for c in cells), *(tables.in_unit(t, own) for t in times)])
    tables.print_table(rows, [], file)

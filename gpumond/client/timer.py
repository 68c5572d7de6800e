"""The timer: what a program calls."""

import functools
import math
import numbers
import operator
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Sized
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Generic, Literal, TypeVar, cast, overload

from gpumond.client import settings
from gpumond.client.cuda.streams import Place, device_index
from gpumond.client.cuda.torch_calls import is_tracing
from gpumond.client.output import files, tables
from gpumond.client.record.loops import is_in_loop, stack_here
from gpumond.client.region import Phase, Region
from gpumond.client.results import Occurrence, Summary, occurrence_of
from gpumond.client.session import Session
from gpumond.client.system import SYSTEM
from gpumond.model.captures import DEFAULT_STEPS, CaptureRequest
from gpumond.model.errors import SettingError
from gpumond.model.metrics.client_tags import mlflow_key
from gpumond.model.region_stats import path_part

if TYPE_CHECKING:
    from typing_extensions import Unpack

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

_MAX_COUNT_NAMES = 100

_timers: "weakref.WeakSet[Timer]" = weakref.WeakSet()


class Timer:
    """Times regions of a program on the host and on the GPU, without waiting for either."""

    _system = SYSTEM

    def __init__(self, **options: "Unpack[settings.Options]") -> None:
        self.session = Session(self._system, settings.Configuration(options))
        self._count_names: dict[str, str] = {}
        _timers.add(self)

    @overload
    def __call__(
        self, label: str | None = None, *, device: object = None, stream: object = None
    ) -> Region: ...
    @overload
    def __call__(self, label: F) -> F: ...
    def __call__(self, label: Any = None, *, device: object = None, stream: object = None) -> Any:
        """A region, for `with` or as a decorator. One with no label is not logged."""
        if type(label) is not str or not label:
            if callable(label):
                return self(device=device, stream=stream)(label)
            label = None if label is None else _checked_label(label)
        if device is None and stream is None:
            return Region(self, label)
        return Region(self, label, _checked_place(device, stream))

    def steps(
        self, iterable: Iterable[T], *, start: int | None = None, accumulate: int = 1
    ) -> "TimedSteps[T]":
        """Iterate, timing each step and its wait for data. A step takes `accumulate` items."""
        settings.require_count("accumulate", accumulate, 1)
        return TimedSteps(self, iterable, _checked_step(start), accumulate)

    def step(self, n: int | None = None) -> None:
        """End the open step, and begin step `n` or the next. If `n` is open, it goes on."""
        if self.session.claim():
            number = _checked_step(n)
            self.session.note_going_on()
            self.session.stepper.end_stray_step()
            still_runs = functools.partial(is_in_loop, stack_here(depth=3), {})
            self.session.stepper.begin_step(number, still_runs)

    def phase(self, label: str) -> Region:
        """A region, such as evaluation, that is kept out of the training step's figures."""
        return Phase(self, _checked_label(label))

    def count(self, **amounts: float) -> None:
        """Count samples, tokens or anything else, for its rate per second."""
        if self.session.is_on():
            counts = {self._count_name(name): _amount(name, n) for name, n in amounts.items()}
            self.session.counted_names.update(counts)
            self.session.stepper.count(counts)

    def capture(self, steps: int = DEFAULT_STEPS) -> None:
        """Record some of the next steps through torch.profiler, for the report. Returns at once."""
        if is_tracing():
            return
        request = CaptureRequest(steps)
        if self.session.is_on():
            if self.session.points.writer is None:
                raise SettingError("A capture goes into the log. Give this timer a logdir.")
            self.session.hooks.catch_up()
            self.session.capturer.ask(request)

    def configure(self, **options: "Unpack[settings.Options]") -> None:
        """Change the given settings. A new `logdir`, `run` or `rank` begins a new directory."""
        self.session.configure(options)

    def summary(self) -> Summary:
        """Each PATH's statistics. Waits for the GPU to finish the regions that have ended."""
        return self.session.summary()

    def history(self) -> list[Occurrence]:
        """The latest 10,000 timed occurrences, in the order in which they ended."""
        return list(map(occurrence_of, self.session.history()))

    def metrics(
        self, *, keys: Literal["tensorboard", "mlflow"] = "tensorboard"
    ) -> dict[str, float]:
        """The newest scalars, under keys that such a logger accepts. Never waits for the GPU."""
        if keys not in ("tensorboard", "mlflow"):
            raise SettingError(f'keys={keys!r} cannot be used. Give "tensorboard" or "mlflow".')
        scalars = self.session.metrics()
        return {mlflow_key(tag): v for tag, v in scalars.items()} if keys == "mlflow" else scalars

    def to_dataframe(self, *, history: bool = False) -> Any:
        """A pandas DataFrame with a row for each PATH, or for each occurrence in the history."""
        return files.dataframe(self.history() if history else self.summary())

    def print_report(self, unit: tables.Unit = "auto", file: IO[str] | None = None) -> None:
        """Print the tree of regions. `unit` is "s", "ms", "us", "ns", "auto" or "row"."""
        tables.print_summary(self.summary(), unit, file)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Save the summary as .csv, or it and the history as .json or .pt."""
        files.save(Path(path).expanduser(), self.summary(), self.history())

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Save the history as a trace that ui.perfetto.dev opens."""
        files.save_trace(Path(path).expanduser(), self.session.history())

    def reset(self) -> None:
        """Forget all results, and log to a new directory from now on. The step counts on."""
        self.session.reset()

    def flush(self) -> bool:
        """Write all that has ended, waiting 5 s at most. True if all of it is on disk."""
        return self.session.flush()

    def close(self) -> None:
        """Write everything and end the threads. Results stay, and another region starts anew."""
        self.session.close(self.session.error_under_way())

    def __enter__(self) -> "Timer":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self.session.close(error)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """In another process it has the same settings, and results of its own."""
        return _rebuilt, (self.session.configuration.options, self is timer)

    def __deepcopy__(self, _: object) -> "Timer":
        return self

    def _count_name(self, name: str) -> str:
        if name not in self._count_names:
            if len(self._count_names) >= _MAX_COUNT_NAMES:
                message = f"More than {_MAX_COUNT_NAMES} names in count(): the rest are '(other)'."
                self.session.warnings.begin("counts", message)
                return "(other)"
            self._count_names[name] = path_part(name)
        return self._count_names[name]

    def __del__(self) -> None:
        if hasattr(self, "session"):  # unless its settings were refused
            self.session.close_soon()


class TimedSteps(Generic[T]):
    """What `steps()` returns. It has the length of what it wraps, and iterates as often."""

    def __init__(
        self, owner: Timer, iterable: Iterable[T], start: int | None, accumulate: int
    ) -> None:
        self._timer = owner
        self._iterable = iterable
        self._start = start
        self._accumulate = accumulate

    def __iter__(self) -> Iterator[T]:
        session = self._timer.session
        if not session.claim():
            return iter(self._iterable)
        start, self._start = self._start, None
        session.note_going_on()
        batches = session.stepper.iterate(self._iterable, start, self._accumulate)
        return _resting_after(batches, session) if session.rest.is_daemon else batches

    def __len__(self) -> int:
        return len(cast(Sized, self._iterable))


def _resting_after(batches: Iterator[T], session: Session) -> Iterator[T]:
    """A daemon process is terminated when its parent ends, so each loop is a task of its own."""
    is_outermost = session.stepper.open_step() is None
    try:
        yield from batches
    finally:
        if is_outermost and not session.stepper.is_training():
            session.end_task()


def _checked_label(label: object) -> str:
    if not isinstance(label, str) or not label:
        raise SettingError(f'{label!r} is not a label. Give some text, such as "forward".')
    # Before 2.7, torch.compile cannot follow the call that makes a subclass plain text.
    return label if type(label) is str else str.__str__(label)


def _checked_step(step: Any) -> int | None:
    if step is None:
        return None
    if not isinstance(step, numbers.Integral) or not 0 <= int(step) < 2**63:
        raise SettingError(f"{step!r} is not a step. Give a whole number from 0 up.")
    return operator.index(step)


def _amount(name: str, amount: Any) -> float:
    if type(amount) is int and amount >= 0:
        return amount
    if getattr(amount, "is_cuda", False):
        raise SettingError(f"Reading {name}= would wait for the GPU. Count it on the CPU.")
    number = amount.item() if hasattr(amount, "item") else amount
    if not isinstance(number, int | float) or not 0 <= number < math.inf:
        raise SettingError(f"{name}={amount!r} cannot be counted. Give a number from 0 up.")
    return number


def _checked_place(device: object, stream: object) -> Place | None:
    if is_tracing():
        return None
    if stream is not None and not hasattr(stream, "cuda_stream"):
        raise SettingError(f"stream={stream!r} is not a torch.cuda.Stream.")
    return Place(device_index(device), stream)


def _rebuilt(options: dict[str, Any], is_shared: bool) -> Timer:
    """Pickles name this function."""
    if not is_shared:
        return Timer(**options)
    timer.session.configuration.add_defaults(options)
    timer.configure()
    return timer


def _after_fork() -> None:
    for each in _timers:
        each.session = each.session.for_forked_child()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)

timer = Timer()
timer.session.configuration.share_with_children()
timer.configure()

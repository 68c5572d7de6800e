"""What `timer(...)` returns: a context manager, a decorator, and the future of its result."""

import math
from collections.abc import Callable
from types import TracebackType
from typing import TYPE_CHECKING, Any, TypeVar, cast

from gpumond.client.decorating import timed
from gpumond.client.results import Occurrence, occurrence_of
from gpumond.client.spans import Span
from gpumond.client.torch_calls import is_tracing
from gpumond.model.errors import GpumondError

if TYPE_CHECKING:
    from gpumond.client.timer import Timer

F = TypeVar("F", bound=Callable[..., Any])

_ONE_PASS_S = 1.0


class Region:
    """Made by the timer, which fills in the slots itself: an `__init__` would cost as much again.

    Under torch.compile, entering and leaving must do nothing at all.
    """

    __slots__ = ("_device", "_label", "_span", "_stream", "_timer")

    _timer: "Timer"
    _label: str | None
    _device: int | None
    _stream: Any
    _span: Span | None

    def __enter__(self) -> "Region":
        timer = self._timer
        if timer._enabled and not is_tracing():  # Timer._is_on, without the cost of a call
            recorder = timer._recorder
            if recorder.resolver is not None or timer._starts():
                span = self._span = recorder.enter(self._label, self._device, self._stream)
                span.owner = self
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if self._span is None or is_tracing():
            return
        recorder = self._timer._recorder
        span = recorder.current.get()
        # One Region may be open several times over, in recursion or in other threads.
        if span is not None and span.owner is self and error is None:
            recorder.close(span)
            recorder.current.set(span.parent)
            return
        if span is None or span.owner is not self:
            span = self._span
        if error is not None and not isinstance(error, GeneratorExit) and not span.closed:
            span.raised = True
            self._timer._session.out_of_memory.note(error, span)
        recorder.leave(span)

    def __call__(self, function: F) -> F:
        """Time each call of `function`, under its own name if the region has no label."""
        if isinstance(function, staticmethod | classmethod):
            return cast(F, type(function)(self(function.__func__)))
        if not callable(function):
            raise TypeError(f"A timer decorates functions, not {function!r}.")
        label = self._label or str(getattr(function, "__name__", type(function).__name__))
        return timed(function, self._again, label)

    def _again(self, label: str) -> "Region":
        region = self._timer(label)
        region._device, region._stream = self._device, self._stream
        return region

    def done(self) -> bool:
        """Whether `result()` would return at once."""
        span, resolver = self._span, self._timer._recorder.resolver
        if span is None:
            return not self._timer._enabled
        if span.end_event is not None and resolver is not None:
            resolver.run_pass(_ONE_PASS_S)
        return span.closed and span.end_event is None

    def result(self, timeout: float | None = None) -> Occurrence:
        """Wait until the GPU has finished this region, for `timeout` seconds at most."""
        span, resolver = self._span, self._timer._recorder.resolver
        if span is None and not self._timer._enabled:
            return Occurrence(self._label)
        if span is None or not span.closed:
            raise GpumondError(
                "This region has not ended. Ask for its result after the with block."
            )
        limit_s = math.inf if timeout is None else timeout
        if resolver is not None and not resolver.wait(lambda: span.end_event is None, limit_s):
            raise TimeoutError(f"The GPU has not finished this region within {timeout} s.")
        return occurrence_of(span)


class Phase(Region):
    """A region that is kept out of the training step's figures."""

    __slots__ = ()

    def __enter__(self) -> "Phase":
        if self._timer._is_on():
            self._span = self._timer._session.stepper.begin_phase(self._label or "")
            self._span.owner = self
        return self

    def _again(self, label: str) -> "Region":
        return self._timer.phase(label)

"""What `timer(...)` returns: a context manager, a decorator, and the future of its result."""

import functools
import math
from collections.abc import Callable
from types import TracebackType
from typing import Any, Protocol, TypeVar, cast

from gpumond.client.cuda.streams import Place
from gpumond.client.cuda.torch_calls import is_tracing
from gpumond.client.record.decorators import timed
from gpumond.client.record.kept import EnterableWhenKept
from gpumond.client.record.marks import End, FinishedRegion, Start
from gpumond.client.results import Occurrence, occurrence_of
from gpumond.client.session import Session
from gpumond.model.errors import GpumondError

F = TypeVar("F", bound=Callable[..., Any])

_ONE_PASS_S = 1.0


class HasSession(Protocol):
    """A timer. A fork gives it a new session, so that is looked up each time."""

    session: Session


class Region(EnterableWhenKept):
    """A region to be timed. Under torch.compile, entering and leaving do nothing at all."""

    __slots__ = ("_end", "_label", "_place", "_start", "_timer")

    def __init__(self, timer: HasSession, label: str | None, place: Place | None = None) -> None:
        self._timer = timer
        self._label = label
        self._place = place
        self._start: Start | None = None
        self._end: End | None = None

    def __enter__(self) -> "Region":
        session = self._timer.session
        # The same as `session.claim()`, without the cost of the call.
        if session.enabled and not is_tracing() and (session.is_claimed or session.claim()):
            self._start = session.recorder.enter(self._label, self, self._place)
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if is_tracing() or (start := self._start) is None:
            return
        session = self._timer.session
        recorder = session.recorder
        if error is None and recorder.innermost() is start:
            self._end = recorder.end(start)
        else:
            self._end = session.leave(recorder.owned_by(self, start), error)

    def __call__(self, function: F) -> F:
        """Time each call of `function`, under its own name if the region has no label."""
        if isinstance(function, staticmethod | classmethod):
            return cast(F, type(function)(self(function.__func__)))
        if not callable(function):
            raise TypeError(f"A timer decorates functions, not {function!r}.")
        label = self._label or str(getattr(function, "__name__", type(function).__name__))
        return timed(function, functools.partial(type(self), self._timer, place=self._place), label)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle has no result. Nor can a stream go to another process, so its device does."""
        stream = self._place and self._place.torch_stream
        place = self._place if stream is None else Place(getattr(stream, "device_index", None))
        return type(self), (self._timer, self._label, place)

    def __deepcopy__(self, _: object) -> "Region":
        return type(self)(self._timer, self._label, self._place)

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        """For a model that the first release saved."""
        slots = state[1]
        Region.__init__(self, slots["_timer"], slots["_label"], Place(slots["_device"]))

    def done(self) -> bool:
        """Whether `result()` would return at once."""
        session, end = self._timer.session, self._last_end()
        if end is None:
            return self._start is None and not session.enabled
        if session.thread is not None and not _has_times(end):
            session.thread.run_pass(_ONE_PASS_S)
        return _has_times(end)

    def result(self, timeout: float | None = None) -> Occurrence:
        """Wait until the GPU has finished this region, for `timeout` seconds at most."""
        session, end = self._timer.session, self._last_end()
        if self._start is None and not session.enabled:
            return Occurrence(self._label)
        if end is None:
            raise GpumondError(
                "This region has not ended. Ask for its result after the with block."
            )
        thread, limit_s = session.thread, math.inf if timeout is None else timeout
        if thread is not None and not thread.wait(lambda: _has_times(end), limit_s):
            raise TimeoutError(f"The GPU has not finished this region within {timeout} s.")
        return occurrence_of(FinishedRegion(*end))

    def _last_end(self) -> End | None:
        """None while it is open again."""
        return None if self._start in self._timer.session.recorder.open else self._end


class Phase(Region):
    """A region that is kept out of the training step's figures."""

    __slots__ = ()

    def __enter__(self) -> "Phase":
        session = self._timer.session
        if session.claim():
            self._start = session.stepper.begin_phase(self._label or "", self)
        return self


def _has_times(end: End) -> bool:
    start = end[0]
    return start.stream is None or start.gpu is not None

"""Standing in for other people's functions for a while, and leaving no trace afterwards."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

Around = Callable[..., Any]
"""Takes the original function and then its arguments, and makes the call."""

_INHERITED = object()


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: object) -> Iterator[None]:
    """If someone else has replaced `value` in turn, it stays, and must do no harm there."""
    before = vars(owner).get(name, _INHERITED)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if vars(owner).get(name) is value:
            if before is _INHERITED:
                delattr(owner, name)
            else:
                setattr(owner, name, before)


class Patches(contextlib.ExitStack):
    """Changes that `close()` takes back. A copy or a pickle has none of them."""

    def wrap(self, owner: Any, name: str, around: Around) -> None:
        """Send the calls of one object's method through `around`, if it has that method."""
        if hasattr(owner, name):
            wrapper = _Wrapper(getattr(owner, name), around)
            self.enter_context(replaced(owner, name, wrapper))
            self.callback(setattr, wrapper, "around", None)

    def __reduce__(self) -> tuple[Any, ...]:
        return Patches, ()


class _Wrapper:
    def __init__(self, original: Callable[..., Any], around: Around) -> None:
        functools.update_wrapper(self, original, updated=())
        self.original = original
        self.around: Around | None = around

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.around is None:
            return self.original(*args, **kwargs)
        return self.around(self.original, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (self.original,)

"""Wrapping a function so that its work is timed, whether it returns, awaits or yields."""

import functools
import inspect
from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import AbstractContextManager
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])
NewRegion = Callable[[str], AbstractContextManager[object]]


def timed(function: F, region: NewRegion, label: str) -> F:
    """A generator is timed each time it runs, and not while it is suspended."""

    def call(*args: Any, **kwargs: Any) -> Any:
        with region(label):
            return function(*args, **kwargs)

    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        with region(label):
            return await function(*args, **kwargs)

    def generator(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        inner = function(*args, **kwargs)
        resume, argument = inner.send, None
        while True:
            with region(label):
                try:
                    item = [resume(argument)]
                except StopIteration as stop:
                    return stop.value
            try:
                resume, argument = inner.send, (yield item.pop())
            except GeneratorExit:
                inner.close()
                raise
            except BaseException as error:  # noqa: BLE001 - it is the generator's to handle
                resume, argument = inner.throw, error

    async def async_generator(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        inner = function(*args, **kwargs)
        resume, argument = inner.asend, None
        while True:
            with region(label):
                try:
                    item = [await resume(argument)]
                except StopAsyncIteration:
                    return
            try:
                resume, argument = inner.asend, (yield item.pop())
            except GeneratorExit:
                await inner.aclose()
                raise
            except BaseException as error:  # noqa: BLE001 - it is the generator's to handle
                resume, argument = inner.athrow, error

    wrapper: Any = call
    if inspect.iscoroutinefunction(function):
        wrapper = coroutine
    elif inspect.isgeneratorfunction(function):
        wrapper = generator
    elif inspect.isasyncgenfunction(function):
        wrapper = async_generator
    # torch.compile caches by code object, and gives up on one that has served eight functions.
    wrapper.__code__ = wrapper.__code__.replace(co_name=getattr(function, "__name__", "call"))
    updated = ("__dict__",) if inspect.isroutine(function) else ()
    return cast(F, functools.update_wrapper(wrapper, function, updated=updated))

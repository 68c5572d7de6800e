"""Wrapping a function so that its work is timed, whether it returns, awaits or yields."""

import functools
import inspect
import types
from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import AbstractContextManager
from typing import Any, TypeVar, cast

from gpumond.client.cuda.torch_calls import is_tracing

F = TypeVar("F", bound=Callable[..., Any])
NewRegion = Callable[[str], AbstractContextManager[object]]


def timed(function: F, region: NewRegion, label: str) -> F:
    """A generator is timed each time it runs, and not while it is suspended."""

    if is_tracing():
        return function
    if isinstance(function, types.MethodType) and inspect.isfunction(function.__func__):
        # A copy of the object then calls its own method, and a pickle can name it.
        return cast(F, types.MethodType(timed(function.__func__, region, label), function.__self__))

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

    wrapper: Any
    if inspect.iscoroutinefunction(function):
        wrapper = coroutine
    elif inspect.isgeneratorfunction(function):
        wrapper = generator
    elif inspect.isasyncgenfunction(function):
        wrapper = async_generator
    elif hasattr(type(function), "__get__"):
        wrapper = _plain_wrapper(function, region, label)
    else:  # no name leads to its wrapper, so that has to be pickled by value
        wrapper = functools.partial(_call, function, region, label)
        return cast(F, functools.update_wrapper(wrapper, function, updated=()))
    # torch.compile caches by code object, and gives up on one that has served eight functions.
    wrapper.__code__ = wrapper.__code__.replace(co_name=getattr(function, "__name__", "call"))
    updated = ("__dict__",) if inspect.isroutine(function) else ()
    return cast(F, functools.update_wrapper(wrapper, function, updated=updated))


def _call(function: Any, region: NewRegion, label: str, /, *args: Any, **kwargs: Any) -> Any:
    with region(label):
        return function(*args, **kwargs)


def _plain_wrapper(function: Any, region: NewRegion, label: str) -> types.FunctionType:
    """`_call` with the globals and the closure of `function`.

    TorchScript reads the source of the wrapped function, but looks its names up in the wrapper.
    """
    scope, cells = globals(), {}
    if inspect.isfunction(function):
        scope = function.__globals__
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    own = {"_timed_function": function, "_timed_region": region, "_timed_label": label}
    cells |= {name: types.CellType(value) for name, value in own.items()}
    code = _wrapper_code(tuple(cells))
    return types.FunctionType(code, scope, closure=tuple(cells[name] for name in code.co_freevars))


@functools.lru_cache(maxsize=256)
def _wrapper_code(free_names: tuple[str, ...]) -> types.CodeType:
    """Only the compiler can give code a closure. Tracebacks show the same lines of `_call`."""
    names = ", ".join(name for name in free_names if name not in ("args", "kwargs"))
    source = f"""def outer({names}):
  def call(*args, **kwargs):
    with _timed_region(_timed_label):
        return _timed_function(*args, **kwargs)
    {names}
  return call.__code__
"""
    made: dict[str, Any] = {}
    exec(compile(source, __file__, "exec"), made)
    code: types.CodeType = made["outer"](*names.split(","))
    return code.replace(co_firstlineno=_call.__code__.co_firstlineno)

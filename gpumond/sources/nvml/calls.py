"""The NVML binding's quirks, and its errors sorted into the three kinds that matter."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import pynvml

from gpumond.model.samples import Gpu
from gpumond.sources.schedule import Backoff, now

Handle = Any
T = TypeVar("T")

NOT_SUPPORTED, NO_PERMISSION, NOT_FOUND, _FUNCTION_NOT_FOUND = 3, 4, 6, 13
_UNINITIALIZED, _DRIVER_NOT_LOADED, _GPU_IS_LOST, _VERSION_MISMATCH = 1, 9, 15, 18
_UNION_MEMBERS = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")


class GpuLostError(Exception):
    """No call on this GPU can work for now."""


def code_of(error: Exception) -> int | None:
    return int(error.value) if isinstance(error, pynvml.NVMLError) else None


def explain(error: Exception) -> str:
    return str(error) if code_of(error) is not None else f"{type(error).__name__}: {error}"


def is_too_new(error: Exception) -> bool:
    """Whether the driver or the binding is from before the call existed."""
    mismatch = getattr(pynvml, "NVMLLibraryMismatchError", AttributeError)
    return isinstance(error, AttributeError | mismatch) or code_of(error) == _FUNCTION_NOT_FOUND


def first_known(*calls: Callable[[], T]) -> T:
    """The result of the first of `calls` that both the driver and the binding know."""
    for call in calls[:-1]:
        try:
            return call()
        except Exception as error:
            if not is_too_new(error):
                raise
    return calls[-1]()


def or_empty(call: Callable[[], list[T]]) -> list[T]:
    """The driver raises NotFound where it has an empty list."""
    try:
        return call()
    except pynvml.NVMLError as error:
        if code_of(error) != NOT_FOUND:
            raise
        return []


class ReadGuard:
    """A guard that lets each kind of read fail alone, and retries it with a backoff."""

    def __init__(self) -> None:
        self.unsupported: dict[str, str] = {}
        self.failing: dict[str, str] = {}
        self._retries: dict[str, tuple[float, Backoff]] = {}

    def attempt(self, name: str, read: Callable[[], T]) -> T | None:
        retry_s, backoff = self._retries.get(name, (0.0, None))
        if backoff and now() < retry_s:
            return None
        try:
            result = read()
        except Exception as error:  # the binding raises more than NVMLError
            code = code_of(error)
            if code in (_UNINITIALIZED, _DRIVER_NOT_LOADED, _GPU_IS_LOST, _VERSION_MISMATCH):
                raise GpuLostError(explain(error)) from error
            lacking = is_too_new(error) or code in (NOT_SUPPORTED, NO_PERMISSION)
            self.forget(name)
            (self.unsupported if lacking else self.failing)[name] = explain(error)
            backoff = backoff or Backoff(0.1, 60.0)
            self._retries[name] = (now() + backoff.next_wait_s(), backoff)
            return None
        if backoff:
            self.forget(name)
        return result

    def forget(self, name: str) -> None:
        for table in (self.unsupported, self.failing, self._retries):
            table.pop(name, None)


def identify(index: int, handle: Handle) -> Gpu:
    """Only the UUID is essential: on WSL, even the name can fail to decode."""
    optional = ReadGuard().attempt
    return Gpu(
        index,
        uuid=text(pynvml.nvmlDeviceGetUUID(handle)),
        name=optional("name", lambda: text(pynvml.nvmlDeviceGetName(handle))),
        pci_bus_id=optional("bus", lambda: text(pynvml.nvmlDeviceGetPciInfo(handle).busId)),
        driver=optional("driver", lambda: text(pynvml.nvmlSystemGetDriverVersion())),
        mig=bool(optional("mig", lambda: pynvml.nvmlDeviceGetMigMode(handle)[0])),
    )


def handle_of(uuid: str | None, cards: Sequence[Gpu]) -> Handle:
    """By its index among `cards`: the look-up by UUID fails if any GPU is lost."""
    if uuid is None:
        raise GpuLostError("it has not answered since the daemon started")
    indices = [card.index for card in cards if card.uuid == uuid]
    cause = "the driver no longer lists it"
    for index in indices or [card.index for card in cards if card.uuid is None]:
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            if text(pynvml.nvmlDeviceGetUUID(handle)) == uuid:
                return handle
        except pynvml.NVMLError as error:
            cause = explain(error)
    raise GpuLostError(cause)


def field(handle: Handle, field_id: int, scope: int | None = None) -> float:
    """One value of GetFieldValues, which has a status and a type of its own."""
    key = field_id if scope is None else (field_id, scope)
    (result,) = pynvml.nvmlDeviceGetFieldValues(handle, [key])
    if result.nvmlReturn:
        raise pynvml.NVMLError(result.nvmlReturn)
    return float(getattr(result.value, _UNION_MEMBERS[result.valueType]))


def text(value: str | bytes) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else value

"""Describing the exception that ends a process."""

import contextlib
import re
import signal
import traceback
from typing import Any, cast

from gpumond.client.probes.calls import Calls
from gpumond.client.probes.workers import is_own_file
from gpumond.client.process.endings import SeenError, ending_of
from gpumond.client.record.marks import Start
from gpumond.model.health.heartbeats import Exits, Failure, FailureReason
from gpumond.model.locations import Location
from gpumond.model.printing.text import shortened

_MAX_MESSAGE_LENGTH = 300
_FROM_WORKER = re.compile(r"Caught (\w+) in DataLoader worker process (\d+)")
_WORKER_DIED = re.compile(r"DataLoader worker \(pid.*?\) (?:is killed by signal: ([^.]+)|exited)")
_FRAME = re.compile(r'^  File "(.*)", line (\d+), in (.*)$', re.MULTILINE)
_AFTER_FRAMES = re.compile(r"^[\w.<>]+(?:: (.*))?$", re.MULTILINE)
_DISTRIBUTED_ERRORS = ("DistBackendError", "DistNetworkError", "DistStoreError")
_OF_A_BACKEND = re.compile(r"gloo|nccl|Connection (closed|reset) by peer", re.IGNORECASE)
_TIMEOUT = re.compile(r"timed? ?out", re.IGNORECASE)


def calls_in(error: BaseException) -> Calls:
    return Calls.of(reversed(list(traceback.walk_tb(error.__traceback__))))


class Failures:
    """Remembers the innermost region that the latest exception has passed through."""

    def __init__(self) -> None:
        self._seen = SeenError()
        self._region: str | None = None

    def note(self, error: BaseException, start: Start) -> None:
        if not self._seen.matches(error) and start.node.label is not None:
            self._seen, self._region = SeenError(error), start.node.site.path

    def describe(self, error: BaseException, step: int | None) -> Failure:
        return failure_of(error, step, self._region if self._seen.matches(error) else None)


def failure_of(error: BaseException, step: int | None = None, region: str | None = None) -> Failure:
    calls, text = calls_in(error), _text_of(error)
    name, location, worker = ending_of(error).error or "", calls.own_location, None
    reason = _reason_for(error, text)
    if caught := _FROM_WORKER.search(text):  # the worker's traceback comes as text
        name, worker, reason = caught[1], int(caught[2]), None
        frames = list(_FRAME.finditer(text))
        own = [Location(f[1], int(f[2]), f[3]) for f in frames if is_own_file(f[1])]
        location = own[-1] if own else location
        raised = _AFTER_FRAMES.search(text, frames[-1].end()) if frames else None
        text = (raised and raised[1]) or ""
    message = shortened(text.strip().partition("\n")[0], _MAX_MESSAGE_LENGTH) or None
    if died := _WORKER_DIED.match(text):  # a signal handler raises it, wherever the loop is
        died = _WORKER_DIED.match(_text_of(error.__cause__ or error)) or died
        return Failure(name, message, step, worker_died=died[1] or "exited")
    return Failure(name, message, step, region or calls.region, location, worker, reason)


def exits_in(error: BaseException) -> Exits | None:
    """What torchrun's or `mp.spawn`'s error tells of its processes."""
    name, told = type(error).__name__, cast(Any, error)
    if name == "ChildFailedError":
        # It ends the others, but an older torchrun lists only those that had failed by then.
        by_rank = {each.global_rank: (each.id, -int(signal.SIGTERM)) for each in _workers(error)}
        by_rank |= {rank: (each.pid, each.exitcode) for rank, each in told.failures.items()}
        return Exits(tuple(by_rank.values()), ranks=tuple(by_rank))
    if name == "ProcessExitedException":
        pid = getattr(told, "error_pid", None) or told.pid  # by the version of torch
        return Exits(((pid, told.exit_code),))
    return None


def _workers(error: BaseException) -> list[Any]:
    """Those of the agent that raised torchrun's error."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code.co_name == "launch_agent":
            with contextlib.suppress(KeyError, AttributeError):
                return list(frame.f_locals["agent"].get_worker_group().workers)
    return []


def _text_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:  # noqa: BLE001 - it is the program's own code
        return ""


def _reason_for(error: BaseException, text: str) -> FailureReason | None:
    is_distributed = type(error).__name__ in _DISTRIBUTED_ERRORS
    if not is_distributed and not (type(error) is RuntimeError and _OF_A_BACKEND.search(text)):
        return None
    return "timeout" if _TIMEOUT.search(text) else "peer"

"""Asking this process's DataLoader workers where they are.

Each worker gets a socket, and a thread that sleeps on it. No signal is sent, and the loader's own
queues are not touched.
"""

import contextlib
import functools
import itertools
import json
import os
import socket
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from typing import Any

from gpumond.client.probes.frames import _own_packages, location_of, package_of
from gpumond.client.process.signals import signals_blocked
from gpumond.client.process.threads import stack_of
from gpumond.model.locations import Location

_LOOP = "_worker_loop"  # what a worker runs, in torch and in torchdata
_MAX_FRAMES = 200
_NO_SIGPIPE: int = getattr(socket, "MSG_NOSIGNAL", 0)  # a program may have made that signal fatal


@dataclass(frozen=True)
class WorkerStack:
    """Where one worker is. `frames` is None if it did not answer in time."""

    worker: int  # as `get_worker_info().id`, so each loader has a worker 0
    pid: int
    frames: tuple[tuple[Location, bool], ...] | None  # innermost first; True for the user's own

    @property
    def own_location(self) -> Location | None:
        return next((location for location, is_own in self.frames or () if is_own), None)

    @property
    def is_idle(self) -> bool:
        """Whether it waits to be given its next batch."""
        outermost = [location.function for location, _ in (self.frames or ())[-2:]]
        return outermost == ["get", _LOOP]


class Worker:
    """A worker process, as its parent sees it."""

    def __init__(self, number: int, pid: int, channel: socket.socket) -> None:
        self.number = number
        self.pid = pid
        self.channel = channel
        self.is_asked = False  # it has one question at most, so the socket never fills
        self._received = b""

    def is_alive(self) -> bool:
        """Asking multiprocessing would reap the worker, and hide its death from the loader."""
        try:
            return bool(self.channel.recv(1, socket.MSG_PEEK))
        except OSError as error:
            return isinstance(error, BlockingIOError)

    def ask(self) -> None:
        self.read()  # an answer that came too late for the last caller
        if not self.is_asked:
            with contextlib.suppress(OSError):
                self.is_asked = bool(self.channel.send(b"?", _NO_SIGPIPE))

    def read(self) -> list[Location] | None:
        """Its answer, once all of that has come."""
        with contextlib.suppress(OSError):
            while chunk := self.channel.recv(65536):
                self._received += chunk
        if not self._received.endswith(b"\n"):
            return None
        answer, self._received, self.is_asked = self._received, b"", False
        return [Location(*row) for row in json.loads(answer)]

    def __del__(self) -> None:
        with contextlib.suppress(OSError):
            self.channel.close()


_workers: dict[int, Worker] = {}  # by PID
_asking = threading.Lock()


def live_workers() -> list[Worker]:
    """Those of all loaders that began after `watch_workers()`, oldest first."""
    return [worker for worker in _workers.copy().values() if worker.is_alive()]


def worker_stacks(timeout_s: float) -> list[WorkerStack]:
    """The present stack of each live worker. Any thread may ask.

    One that is starting, is stopped, or is in a call that keeps the GIL, does not answer.
    """
    deadline, workers = time.monotonic() + timeout_s, live_workers()
    answers: dict[int, list[Location]] = {}
    if workers and _asking.acquire(timeout=timeout_s):
        try:
            answers = _collect(workers, deadline)
        finally:
            _asking.release()
    return [WorkerStack(each.number, each.pid, _marked(answers.get(each.pid))) for each in workers]


def is_own_file(file: str) -> bool:
    package = package_of(file)
    return package is None or package in _own_packages


def _collect(workers: list[Worker], deadline: float) -> dict[int, list[Location]]:
    answers = {}
    waiting: dict[Any, Worker] = {worker.channel: worker for worker in workers}
    for worker in workers:
        worker.ask()
    while waiting and (ready := wait(waiting, max(deadline - time.monotonic(), 0))):
        for channel in ready:
            worker = waiting[channel]
            if (answer := worker.read()) is not None:
                answers[worker.pid] = answer
            if answer is not None or not worker.is_alive():
                del waiting[channel]
    return answers


def _marked(stack: list[Location] | None) -> tuple[tuple[Location, bool], ...] | None:
    """Only the parent knows which installed packages are the user's own."""
    if stack is None:
        return None
    return tuple((location, is_own_file(location.file)) for location in stack)


@functools.cache
def watch_workers() -> None:
    """Prepare each worker that starts from now on to be asked."""
    original = BaseProcess.start

    @functools.wraps(original)
    def start(process: BaseProcess) -> None:
        number = _worker_number(process)
        if number is None:
            original(process)
        else:
            _start_worker(process, number, original)

    BaseProcess.start = start  # type: ignore[method-assign,assignment]
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_after_fork)


def _worker_number(process: BaseProcess) -> int | None:
    """None for any process but a loader's worker."""
    with contextlib.suppress(KeyError, AttributeError, ValueError, IndexError, TypeError):
        code = vars(process)["_target"].__code__
        if code.co_name == _LOOP and package_of(code.co_filename) in ("torch", "torchdata"):
            return int(vars(process)["_args"][code.co_varnames.index("worker_id")])
    return None


def _start_worker(process: BaseProcess, number: int, start: Callable[[BaseProcess], None]) -> None:
    try:
        ours, theirs = socket.socketpair()
    except OSError:  # the loader has more need of the last descriptors
        start(process)
        return
    ours.setblocking(False)
    worker = Worker(number, 0, ours)
    vars(process)["_target"] = functools.partial(_run_worker, theirs, vars(process)["_target"])
    with theirs:
        start(process)
    worker.pid = process.pid or 0
    _workers[worker.pid] = worker
    weakref.finalize(process, _workers.pop, worker.pid, None)


def _run_worker(channel: socket.socket, loop: Callable[..., None], *args: Any) -> None:
    answer = functools.partial(_answer, channel, threading.get_ident())
    with contextlib.suppress(RuntimeError), signals_blocked():  # there are no threads to be had
        threading.Thread(target=answer, name="gpumond-stacks", daemon=True).start()
    loop(*args)


def _answer(channel: socket.socket, thread: int) -> None:
    with contextlib.suppress(OSError), channel:
        channel.setblocking(True)
        while channel.recv(1):
            channel.sendall(json.dumps(_stack_of(thread)).encode() + b"\n", _NO_SIGPIPE)


def _stack_of(thread: int) -> list[tuple[str, int, str]]:
    """Beyond the worker's loop, a forked worker has the frames that its parent had."""
    frames = stack_of(thread)
    inside = itertools.takewhile(lambda frame: frame.f_code is not _run_worker.__code__, frames)
    locations = map(location_of, itertools.islice(inside, _MAX_FRAMES))
    return [(each.file, each.line, each.function) for each in locations]


def _after_fork() -> None:
    global _asking
    _asking = threading.Lock()
    _workers.clear()

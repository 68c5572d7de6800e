"""Describing a process that has stopped making progress."""

import contextlib
import sys
import threading
from dataclasses import replace

from gpumond.client.probes.calls import calls_of, program_threads
from gpumond.client.probes.health.activity import Activity, ActivityProbe
from gpumond.client.probes.health.failures import failure_of
from gpumond.client.probes.workers import WorkerStack, worker_stacks
from gpumond.client.process.endings import uncaught_error
from gpumond.logs.live.processes import process_state
from gpumond.model.health.heartbeats import Failure, ProcessState, Stack, Stacks, Stand

_WORKERS_ANSWER_S = 0.5
_COLLECTIVES_LOGGED = 8
_USUAL_AMONG = 64  # the latest collectives
_MAX_FRAMES = 64
_MAX_STACKS = 64
_MAX_SIBLINGS = 256


def stand_of(probe: ActivityProbe, now: Activity, thread: int, *, in_loop: bool) -> Stand:
    calls, wait, recorded = now.calls, probe.wait_of(now), probe.collectives()
    if wait is None and calls.region == "backward" and probe.lacks_flight_recorder():
        wait = "collective"  # DDP's wait for the gradients has no frame of its own
    pending = next((each for each in recorded if not each.is_done), None)
    usual = {(each.name, each.elements) for each in recorded[-_USUAL_AMONG:] if each.is_done}
    stand = Stand(
        location=calls.own_location,
        call=calls.library_call,
        wait=wait,
        in_loop=in_loop,
        collective=pending,
        is_unusual=pending is not None and (pending.name, pending.elements) not in usual,
        gpu_drained=now.gpu_drained,
        handling=_exception_in(thread),
    )
    return _with_worker(stand) if wait == "loader" else stand


def stacks_of(probe: ActivityProbe, now: Activity, thread: int) -> Stacks:
    threads = sorted(program_threads(), key=lambda each: each.ident != thread)[:_MAX_STACKS]
    recorded = probe.collectives()
    first_pending = next((n for n, each in enumerate(recorded) if not each.is_done), len(recorded))
    first = max(first_pending - _COLLECTIVES_LOGGED // 2, 0)
    return Stacks(
        threads=tuple(
            Stack(each.name, tuple(c.location for c in calls_of(each.ident or 0)[:_MAX_FRAMES]))
            for each in threads
        ),
        workers=tuple(map(_worker_stack, worker_stacks(_WORKERS_ANSWER_S)[:_MAX_STACKS])),
        collectives=tuple(recorded[first : first + _COLLECTIVES_LOGGED]),
        gpu_drained=now.gpu_drained,
        siblings=_siblings(),
    )


def _with_worker(stand: Stand) -> Stand:
    """While the loop waits for one worker, the others fill their share of the queue and rest."""
    busy = [each for each in worker_stacks(_WORKERS_ANSWER_S) if not each.is_idle]
    if not busy:
        return stand
    stuck = min(busy, key=lambda each: (each.frames is not None, each.own_location is None))
    if stuck.frames is None:
        return replace(stand, call=None, worker=stuck.worker, worker_state=process_state(stuck.pid))
    called = None
    for location, is_own in stuck.frames:
        if is_own:
            return replace(stand, location=location, call=called, worker=stuck.worker)
        called = location.function
    return replace(stand, call=stuck.frames[0][0].function, worker=stuck.worker)


def _worker_stack(worker: WorkerStack) -> Stack:
    frames = (worker.frames or ())[:_MAX_FRAMES]
    return Stack(f"worker {worker.worker}", tuple(location for location, _ in frames))


def _exception_in(thread: int) -> Failure | None:
    """A rank that has raised may hang in its `finally`, or as Python waits for its threads."""
    error: object = sys._current_exceptions().get(thread)  # noqa: SLF001
    if isinstance(error, tuple):  # before Python 3.12
        error = error[1]
    if thread == threading.main_thread().ident:
        error = uncaught_error() or error
    if isinstance(error, Exception) and not isinstance(error, StopIteration):
        return replace(failure_of(error), message=None)
    return None


def _siblings() -> tuple[tuple[int, ProcessState], ...]:
    """The other ranks of this host are among them, and one of those may be unable to log."""
    import psutil  # a timer that does not log is spared the import

    with contextlib.suppress(psutil.Error, OSError):
        if parent := psutil.Process().parent():
            pids = [child.pid for child in parent.children()][:_MAX_SIBLINGS]
            return tuple((pid, state) for pid in pids if (state := process_state(pid)))
    return ()

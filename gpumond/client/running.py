"""The sessions that run in this process, and how they end with it, with a task, or in a fork."""

import atexit
import os
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from gpumond.client.process import endings
from gpumond.model.points import Ending

if TYPE_CHECKING:
    from gpumond.client.session import Session

sessions: set["Session"] = set()
hooked: set["Session"] = set()  # that hooks have timed with
parents: set["Session"] = set()  # a forked child must not even destroy its parent's CUDA events


def countdown() -> Callable[[float], float]:
    """Gives the seconds that are left until a deadline that counts from now."""
    began = time.monotonic()
    return lambda deadline_s: max(began + deadline_s - time.monotonic(), 0.0)


def stop_all(stopping: Sequence["Session"], ending: Ending) -> None:
    """Takes under 5 s in all, whatever the GPU and the disk do, once captures are stored."""
    for session in stopping:
        session.capturer.close(session.system.capture_deadline_s)
    left_until = countdown()
    threads = {session: session.thread for session in stopping if session.thread is not None}
    for session, thread in threads.items():
        thread.catch_up(left_until(session.system.gpu_deadline_s))
    for session in threads:
        session.stop(ending)
    for session, thread in threads.items():
        thread.join(left_until(session.system.thread_deadline_s))
        if session.sampler is not None:
            session.sampler.join(left_until(session.system.thread_deadline_s))
        session.watchdog.join(left_until(session.system.thread_deadline_s))
    for session in threads:
        if (writer := session.points.writer) is not None:
            writer.close(left_until(session.system.disk_deadline_s))


def at_exit() -> None:
    failure = endings.failure_under_way()
    stopping = list(sessions)
    for session in stopping:
        session.note_exit(failure)
    stop_all(stopping, endings.ending_of(failure))


def at_task_end() -> None:
    for session in list(sessions):
        session.end_task()


def _after_fork() -> None:
    parents.update(sessions)
    sessions.clear()
    hooked.clear()


atexit.register(at_exit)  # at import, so that it runs after the program's own handlers
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)

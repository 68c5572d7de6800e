"""Keeping the program's signals from our threads."""

import contextlib
import signal
from collections.abc import Iterator

_OF_A_FAULT = ("SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL", "SIGABRT")  # faulthandler needs these


@contextlib.contextmanager
def signals_blocked() -> Iterator[None]:
    """Threads that start in here inherit that, and so never take a signal.

    One that the program blocks, to wait for it with `sigwait`, would otherwise go to a thread of
    ours, and end the process.
    """
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    blocked = signal.valid_signals() - {getattr(signal, name) for name in _OF_A_FAULT}
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:  # the call that blocks also runs handlers, which may raise
        signal.pthread_sigmask(signal.SIG_BLOCK, blocked)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)

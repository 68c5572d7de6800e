"""Handling signals at once, whatever the main thread is waiting for.

Python runs a handler only when the main thread next wakes. A signal does not wake it if the kernel
picks another thread, or if it comes just before the wait begins.
"""

import os
import signal
import threading
from collections.abc import Callable, Iterable


class SignalListener:
    """A thread that calls `handle` with each signal's number. Create it on the main thread."""

    def __init__(self, numbers: Iterable[int], handle: Callable[[int], object]) -> None:
        reader, self._writer = os.pipe()
        os.set_blocking(self._writer, False)
        self._writer_before = signal.set_wakeup_fd(self._writer, warn_on_full_buffer=False)
        self._handlers_before = {n: signal.signal(n, lambda *_: None) for n in numbers}
        threading.Thread(
            target=self._listen, args=(reader, handle), name="gpumond-signals", daemon=True
        ).start()

    def close(self) -> None:
        for number, handler in self._handlers_before.items():
            signal.signal(number, handler)
        signal.set_wakeup_fd(self._writer_before)
        os.close(self._writer)

    def _listen(self, reader: int, handle: Callable[[int], object]) -> None:
        while caught := os.read(reader, 1):
            if caught[0] in self._handlers_before:
                handle(caught[0])
        os.close(reader)

"""The daemon's end of the NVML helper."""

import contextlib
import pickle
import queue
import sys
import threading
from collections.abc import Sequence

from gpumond.model.errors import DriverError
from gpumond.model.samples import Gpu
from gpumond.sources import forks
from gpumond.sources.children import Children, describe_exit, kill, python_environment
from gpumond.sources.schedule import Schedule
from gpumond.sources.source import Deliver, Ended, Inventory, SourceOptions

_OPEN_TIMEOUT_S = 30.0


class NvmlSource:
    name = "nvml"
    slowness_s = 0.0

    def __init__(self, children: Children, options: SourceOptions) -> None:
        # -S skips the start-up hooks of the user's packages, which cost memory for nothing.
        command = [sys.executable, "-S", "-m", "gpumond.sources.nvml.helper"]
        self._helper = children.spawn(command, env=python_environment(), interactive=True)
        assert self._helper.stdin
        assert self._helper.stdout
        self._input, self._output = self._helper.stdin, self._helper.stdout
        forks.keep_from_forks(self._input.fileno())
        self._first: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._deliver: Deliver = self._first.put
        self._thread = threading.Thread(target=self._receive, name="gpumond-nvml", daemon=True)
        self._thread.start()
        self._send(options)
        self.inventory = self._await_inventory()

    def watch(self, gpus: Sequence[Gpu], schedule: Schedule, deliver: Deliver) -> None:
        self._deliver = deliver
        self._send((gpus, schedule))
        if not self._first.empty():
            deliver(Ended("the helper ended before it could start"))

    def finish(self, timeout_s: float) -> None:
        self._send(timeout_s)
        self._thread.join(timeout_s)

    def close(self) -> None:
        self._deliver = lambda message: None
        kill(self._helper)
        with contextlib.suppress(OSError, ValueError):
            forks.forget(self._input.fileno())
            self._input.close()

    def _await_inventory(self) -> Inventory:
        try:
            first = self._first.get(timeout=_OPEN_TIMEOUT_S)
        except queue.Empty:
            first = Ended(f"no answer in {_OPEN_TIMEOUT_S:g} s")
        if isinstance(first, Inventory):
            return first
        self.close()
        raise DriverError(first.cause if isinstance(first, Ended) else repr(first))

    def _send(self, message: object) -> None:
        with contextlib.suppress(OSError, ValueError):  # _receive reports its death
            self._input.write(pickle.dumps(message))
            self._input.flush()

    def _receive(self) -> None:
        message = None
        with self._output:
            while not isinstance(message, Ended):
                try:
                    message = pickle.load(self._output)
                except Exception:  # noqa: BLE001 - a stream cut by a crash fails in many ways
                    message = Ended(f"the helper process {describe_exit(self._helper)}")
                self._deliver(message)

"""The helper process. It talks to NvmlSource in pickles, on its standard input and output.

Given SourceOptions, it sends an Inventory or Ended. Given the GPUs and the schedule, it sends
SourceData. It exits when told to finish, or at once when its input closes.
"""

import os
import pickle
import sys
import threading
import time
from collections.abc import Callable

from gpumond.model.errors import DriverError
from gpumond.sources.source import Ended, Inventory, SourceOptions


class Helper:
    def __init__(self) -> None:
        self._output = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)  # the library prints warnings
        self._sending = threading.Lock()
        self._inventory = Inventory((), frozenset())

    def run(self) -> None:
        # This thread never calls the driver, so it always notices that the daemon has gone.
        options = pickle.load(sys.stdin.buffer)
        self._start(lambda: self._open(options))
        gpus, schedule = pickle.load(sys.stdin.buffer)
        from gpumond.sources.nvml.sampler import CardSampler, InstanceSampler

        stop = threading.Event()
        shared = (self._inventory, options, schedule, self._send, stop)
        cards = [CardSampler(gpu, *shared) for gpu in gpus if not gpu.instance]
        instances = [InstanceSampler(gpu, *shared) for gpu in gpus if gpu.instance]
        threads = [self._start(sampler.run) for sampler in (*cards, *instances)]
        for sampler in cards:
            self._start(sampler.xids.run)
        timeout_s = pickle.load(sys.stdin.buffer)
        stop.set()
        deadline = time.monotonic() + timeout_s
        for thread in threads:
            thread.join(deadline - time.monotonic())

    def _open(self, options: SourceOptions) -> None:
        # Imported here so that a missing or broken binding is reported like any other cause.
        from gpumond.sources.nvml.inventory import renumbered, take_inventory

        self._inventory = take_inventory(options)
        self._send(renumbered(self._inventory))

    def _start(self, work: Callable[[], None]) -> threading.Thread:
        def work_or_exit() -> None:
            try:
                work()
            except Exception as error:  # noqa: BLE001 - the daemon reports it and restarts us
                plain = isinstance(error, DriverError) or "NVMLError" in type(error).__name__
                self._send(Ended(str(error) if plain else f"{type(error).__name__}: {error}"))
                os._exit(1)

        thread = threading.Thread(target=work_or_exit, daemon=True)
        thread.start()
        return thread

    def _send(self, message: object) -> None:
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        with self._sending:
            self._output.write(data)
            self._output.flush()


if __name__ == "__main__":
    try:
        Helper().run()
    finally:
        os._exit(0)  # threads may be stuck in the driver

"""torch's profiler, used once and then taken out of the process again."""

import contextlib
import json
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gpumond.client.cuda import profiler_calls
from gpumond.client.cuda.streams import Device
from gpumond.client.cuda.torch_calls import distributed_rank, loaded_torch

# Unless CUPTI is torn down, it goes on slowing each launch: 11 to 15% of a launch-bound loop.
_TEARDOWN = "TEARDOWN_CUPTI"
_LONGEST_TEARDOWN_S = 0.5
_NAP_S = 0.002


class Profiler:
    """All its methods belong to one thread, since torch's profiler does."""

    def __init__(self, devices: Sequence[Device]) -> None:
        self._devices = devices
        self._profile = profiler_calls.new_profile(on_gpu=bool(devices))
        self._is_started = False
        self._sets_teardown = bool(devices) and _TEARDOWN not in os.environ

    def prepare(self) -> None:
        """CUPTI's first kernels are slow, so a step should pass before `start`."""
        if self._sets_teardown:
            os.environ[_TEARDOWN] = "1"
        try:
            with self._on_own_device():
                profiler_calls.prepare(self._profile)
        except Exception:
            self._unset_teardown()
            raise

    def wait_for_gpu(self) -> None:
        for device in self._devices:
            device.api.torch_cuda.synchronize(device.index)

    def start(self, *, with_stacks: bool) -> None:
        self._is_started = True
        with self._on_own_device():
            profiler_calls.start(self._profile, with_stacks=with_stacks)
        if ranks := distributed_rank():
            fields = {"rank": ranks[0], "world_size": ranks[1]}
            profiler_calls.add_metadata("distributedInfo", json.dumps(fields))

    def stop(self) -> None:
        try:
            if not self._is_started:  # torch has no other way to take `prepare` back
                self.start(with_stacks=False)
            threads = _thread_ids()
            with self._on_own_device():
                self._profile.__exit__(None, None, None)
            if self._devices and os.environ.get(_TEARDOWN) == "1":
                self._await_teardown(_thread_ids() - threads)
        finally:
            self._unset_teardown()

    def export(self, path: Path) -> None:
        self._profile.export_chrome_trace(str(path))

    def release(self) -> None:
        """Its events take tens of MB, and would otherwise wait for a garbage collection."""
        self._profile = None

    def _await_teardown(self, threads: set[str]) -> None:
        """It runs on a new thread, and ends within a call of CUDA.

        Until then, another profiler would lose its events to it, and an exit could hang.
        """
        deadline = time.monotonic() + _LONGEST_TEARDOWN_S
        while threads & _thread_ids() and time.monotonic() < deadline:
            time.sleep(_NAP_S)
            self.wait_for_gpu()

    def _unset_teardown(self) -> None:
        if self._sets_teardown:
            os.environ.pop(_TEARDOWN, None)

    def _on_own_device(self) -> Any:
        """torch waits for the current GPU, which opens a context if the program has none there."""
        if not self._devices:
            return contextlib.nullcontext()
        return loaded_torch().cuda.device(self._devices[0].index)


def _thread_ids() -> set[str]:
    try:
        return set(os.listdir("/proc/self/task"))
    except OSError:
        return set()

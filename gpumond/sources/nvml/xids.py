"""Waiting for one GPU's Xid errors, on a thread that a stuck sampler cannot hold up."""

import math
import time
from collections.abc import Sequence

import pynvml

from gpumond.model.samples import Gpu
from gpumond.sources.nvml.calls import code_of, explain, handle_of
from gpumond.sources.schedule import Backoff, now
from gpumond.sources.source import Deliver, Xid

# Asking for any kind of event that the GPU lacks would fail the whole registration.
_XID_EVENTS = 0x8
_TIMEOUT = 10
_WHOLE_CARD = 0xFFFFFFFF
_WAIT_MS = 30_000
_STABLE_S = 10.0


class XidListener:
    def __init__(self, gpu: Gpu, cards: Sequence[Gpu], deliver: Deliver) -> None:
        self.problem: str | None = "not listening yet"
        self.listening_since_s = math.inf
        self._gpu = gpu
        self._cards = cards
        self._deliver = deliver

    def run(self) -> None:
        backoff = Backoff(0.5, 15.0)
        while True:
            try:
                self._listen()
            except Exception as error:  # noqa: BLE001 - shown by `doctor`, and tried again
                self.problem = explain(error)
            if now() - self.listening_since_s > _STABLE_S:
                backoff.reset()
            self.listening_since_s = math.inf
            time.sleep(backoff.next_wait_s())

    def _listen(self) -> None:
        events = pynvml.nvmlEventSetCreate()
        try:
            handle = handle_of(self._gpu.uuid, self._cards)
            pynvml.nvmlDeviceRegisterEvents(handle, _XID_EVENTS, events)
            self.problem, self.listening_since_s = None, now()
            while True:
                try:
                    event = pynvml.nvmlEventSetWait(events, _WAIT_MS)
                except pynvml.NVMLError as error:
                    if code_of(error) != _TIMEOUT:
                        raise
                else:
                    gpu_instance = None
                    if self._gpu.mig and event.gpuInstanceId != _WHOLE_CARD:
                        gpu_instance = event.gpuInstanceId
                    self._deliver(Xid(self._gpu.key, event.eventData, gpu_instance))
        finally:
            pynvml.nvmlEventSetFree(events)

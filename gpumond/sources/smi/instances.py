"""Following the MIG instances of some cards through nvidia-smi."""

import math
import threading
from collections.abc import Iterator, Sequence

from gpumond.model.errors import DriverError
from gpumond.model.samples import Gpu, GpuKey
from gpumond.sources.aggregation import RangeCheck
from gpumond.sources.schedule import SLOW_S, now
from gpumond.sources.smi.mig import InstanceState
from gpumond.sources.smi.program import Smi
from gpumond.sources.source import Deliver, GpuReading, Inventory, LayoutChanged, ProcessListing

_STALE_AFTER_S = 3 * SLOW_S
_METHOD = f"one reading, every {SLOW_S:g} s"


class _WatchedInstance:
    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.values: dict[str, float] = {}  # those that no reading has had yet
        self.methods: dict[str, str] = {}
        self.read_s = -math.inf

    def note(self, state: InstanceState) -> None:
        accepts = RangeCheck().accepts
        self.values = {tag: value for tag, value in state.values.items() if accepts(tag, value)}
        self.methods = dict.fromkeys(self.values, _METHOD)
        self.read_s = now()


class InstanceWatcher:
    """A reader of the memory and the processes of instances. `read` blocks on nvidia-smi."""

    def __init__(self, smi: Smi, inventory: Inventory, gpus: Sequence[Gpu]) -> None:
        answering = [gpu for gpu in gpus if gpu.uuid in inventory.answering]
        self.cards = [gpu for gpu in answering if gpu.mig and not gpu.instance]
        self.failing: dict[str, str] = {}
        self.has_tried = not self.cards
        self._smi = smi
        self._layouts = inventory.instances
        self._watched = {gpu.key: _WatchedInstance(gpu) for gpu in answering if gpu.instance}
        self._lock = threading.Lock()

    def read(self, deliver: Deliver) -> None:
        try:
            found = self._smi.read_instances(self.cards)
        except DriverError as error:
            self.failing = {"MIG instances": str(error)}
        else:
            self.failing = {}
            for card_uuid, states in found.items():
                self._note(card_uuid, {state.gpu.key: state for state in states}, deliver)
        self.has_tried = True

    def readings_on(self, card: GpuReading) -> Iterator[GpuReading]:
        """Between two reads, an instance is up while its card is, and has no other figure."""
        with self._lock:
            watched = [each for each in self._watched.values() if each.gpu.index == card.key]
        for each in watched:
            if now() - each.read_s < _STALE_AFTER_S:
                with self._lock:
                    values, each.values = each.values | {"health/up": 1.0}, {}
                yield GpuReading(each.gpu.key, card.tick, card.span_s, values, each.methods)

    def _note(self, card_uuid: str, states: dict[GpuKey, InstanceState], deliver: Deliver) -> None:
        known = {gpu.key for gpu in self._layouts.get(card_uuid, ())}
        with self._lock:
            removed = tuple(key for key in known - states.keys() if self._watched.pop(key, None))
            present = [key for key in states if key in self._watched]
            for key in present:
                self._watched[key].note(states[key])
        for key in present:
            deliver(ProcessListing(key, SLOW_S, states[key].processes))
        if known != states.keys():
            deliver(LayoutChanged(removed))

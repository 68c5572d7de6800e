"""Opening NVML and finding out which GPUs answer, though some may hang."""

import contextlib
import dataclasses
import itertools
import queue
import threading
import time

import pynvml

from gpumond.model.errors import DriverError
from gpumond.model.samples import Gpu
from gpumond.sources.nvml.calls import NO_PERMISSION, ReadGuard, code_of, explain, identify
from gpumond.sources.nvml.meters import meters
from gpumond.sources.nvml.mig import instances_on
from gpumond.sources.nvml.reader import GpuReader
from gpumond.sources.schedule import SHORTEST_SPAN_S
from gpumond.sources.source import Inventory, SourceOptions

_FIRST_ANSWER_S = 20.0
_NEXT_ANSWER_S = 5.0  # without persistence mode, each GPU takes seconds to wake


def take_inventory(options: SourceOptions) -> Inventory:
    """Each GPU gets a full trial read, so that one that would hang or crash us does so now.

    The indices are the driver's. It may count cards that a device cgroup denies us, which are
    left out: they are others', and not down.
    """
    pynvml.nvmlInit()
    gpus = [Gpu(index) for index in range(pynvml.nvmlDeviceGetCount())]
    if not gpus:
        raise DriverError("the driver lists no GPU")
    outcomes: queue.SimpleQueue[tuple[int, str | None]] = queue.SimpleQueue()
    layouts: dict[int, tuple[Gpu, ...] | None] = {}
    denied: set[int] = set()

    def probe(index: int) -> None:
        handle = None
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            gpus[index] = identify(index, handle)
            reader = GpuReader(index, handle, meters(handle, options), options)
            time.sleep(SHORTEST_SPAN_S)
            reader.list_processes()
            reading = reader.finish(0)
            layouts[index] = ReadGuard().attempt(
                "MIG", lambda: tuple(instances_on(gpus[index], handle))
            )
            problem = None if reading.values else next(iter(reading.failing.values()), "no data")
        except Exception as error:  # noqa: BLE001 - one GPU's failure must not hide the others
            problem = explain(error)
            if handle is None and code_of(error) == NO_PERMISSION:
                denied.add(index)
        outcomes.put((index, problem))

    for gpu in gpus:
        threading.Thread(target=probe, args=(gpu.index,), daemon=True).start()
    problems: dict[int, str | None] = {}
    with contextlib.suppress(queue.Empty):
        while len(problems) < len(gpus):
            index, problem = outcomes.get(timeout=_NEXT_ANSWER_S if problems else _FIRST_ANSWER_S)
            problems[index] = problem
    answering = [gpus[index] for index, problem in problems.items() if problem is None]
    if not answering:
        raise DriverError(f"no GPU answers ({next(iter(problems.values()), 'the driver hangs')})")
    instances = {
        card.uuid: layout
        for card in answering
        if card.uuid and (layout := layouts[card.index]) is not None
    }
    devices = itertools.chain(answering, *instances.values())
    cards = tuple(gpu for gpu in gpus if gpu.index not in denied)
    return Inventory(cards, frozenset(gpu.uuid for gpu in devices if gpu.uuid), instances)


def renumbered(inventory: Inventory) -> Inventory:
    """Without the gaps that denied cards leave, as nvidia-smi and CUDA number the rest."""
    numbers = {card.index: number for number, card in enumerate(inventory.gpus)}

    def renumber(gpus: tuple[Gpu, ...]) -> tuple[Gpu, ...]:
        return tuple(dataclasses.replace(gpu, index=numbers[gpu.index]) for gpu in gpus)

    instances = {uuid: renumber(layout) for uuid, layout in inventory.instances.items()}
    return Inventory(renumber(inventory.gpus), inventory.answering, instances)

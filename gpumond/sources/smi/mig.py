"""Reading MIG instances, for which there is no CSV: `-L` names them, and `-q` has their figures."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gpumond.model.samples import Gpu, MigInstance, Process
from gpumond.sources.smi.rows import number

_CARD = re.compile(r"GPU [0-9]+: .*\(UUID: (GPU-[0-9a-f-]+)\)")
_INSTANCE = re.compile(r"MIG (\S+) +Device +([0-9]{1,3}): \(UUID: (MIG-\S+)\)")

# Limits come before what they bound.
_MEMORY_TAGS = {
    "Total": "memory/total_mib",
    "Reserved": "memory/reserved_mib",
    "Used": "memory_used",
}

Listing = dict[str, dict[int, tuple[str, str]]]
"""By the card's UUID and the instance's index: its UUID and its profile."""


@dataclass(frozen=True)
class InstanceState:
    """What `-q` says of one instance."""

    gpu: Gpu
    values: dict[str, float]
    processes: tuple[Process, ...]


@dataclass(frozen=True)
class _Item:
    """A line of `-q`, with the lines that are indented below it."""

    name: str
    value: str
    parts: list["_Item"]

    def named(self, ending: str) -> Iterator["_Item"]:
        """By the name's end, since newer drivers put "Shared" before some."""
        return (part for part in self.parts if part.name.endswith(ending))

    def number(self, name: str) -> float | None:
        return next((number(part.value) for part in self.parts if part.name == name), None)


def parse_listing(lines: Sequence[bytes]) -> Listing:
    listing: Listing = {}
    instances: dict[int, tuple[str, str]] = {}
    for line in map(str.strip, _whole_lines(lines)):
        if card := _CARD.fullmatch(line):
            instances = listing[card[1]] = {}
        elif instance := _INSTANCE.fullmatch(line):
            instances[int(instance[2])] = (instance[3], instance[1])
    return listing


def parse_details(
    lines: Sequence[bytes], listing: Listing, cards: Sequence[Gpu]
) -> dict[str, list[InstanceState]]:
    """By the card's UUID. A card on whose instances `-q` and `-L` disagree is left out."""
    sections = {
        uuid.value: section
        for section in _outline(lines).parts
        for uuid in section.named("GPU UUID")
    }
    found = {}
    for card in cards:
        if card.uuid in sections and card.uuid in listing:
            states = list(_states(card, sections[card.uuid], listing[card.uuid]))
            detailed = list(sections[card.uuid].named("MIG Device"))
            if len(states) == len(detailed) == len(listing[card.uuid]):
                found[card.uuid] = states
    return found


def _states(
    card: Gpu, section: _Item, names: dict[int, tuple[str, str]]
) -> Iterator[InstanceState]:
    assert card.uuid
    processes = _processes(section)
    for device in section.named("MIG Device"):
        index, gpu_instance, compute_instance = map(
            device.number, ("Index", "GPU Instance ID", "Compute Instance ID")
        )
        if index is None or index not in names or gpu_instance is None or compute_instance is None:
            continue
        uuid, profile = names[int(index)]
        instance = MigInstance(card.uuid, int(gpu_instance), int(compute_instance), profile)
        values = {
            tag: value
            for memory in device.named("FB Memory Usage")
            for name, tag in _MEMORY_TAGS.items()
            if (value := memory.number(name)) is not None
        }
        own = sorted(processes[gpu_instance, compute_instance], key=lambda process: process.pid)
        yield InstanceState(card.with_instance(uuid, instance), values, tuple(own))


def _processes(section: _Item) -> dict[tuple[float | None, float | None], list[Process]]:
    """By the IDs of their instance, which stand on the two lines before each."""
    found = defaultdict(list)
    gpu_instance = compute_instance = None
    for item in (item for listed in section.named("Processes") for item in listed.parts):
        if item.name == "GPU instance ID":
            gpu_instance = number(item.value)
        elif item.name == "Compute instance ID":
            compute_instance = number(item.value)
        elif item.name == "Process ID" and (pid := number(item.value)):
            only_draws = any(kind.value == "G" for kind in item.named("Type"))
            process = Process(int(pid), item.number("Used GPU Memory"), compute=not only_draws)
            found[gpu_instance, compute_instance].append(process)
    return found


def _outline(lines: Sequence[bytes]) -> _Item:
    top = _Item("", "", [])
    parents = [(-1, top)]
    for line in filter(str.strip, _whole_lines(lines)):
        indent = len(line) - len(line.lstrip())
        name, _, value = line.partition(" : ")
        while parents[-1][0] >= indent:
            parents.pop()
        item = _Item(name.strip(), value.strip(), [])
        parents[-1][1].parts.append(item)
        parents.append((indent, item))
    return top


def _whole_lines(lines: Sequence[bytes]) -> Iterator[str]:
    return (line.decode(errors="replace") for line in lines if line.endswith(b"\n"))

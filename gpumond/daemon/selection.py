"""Choosing the GPUs to watch, from --gpus or CUDA_VISIBLE_DEVICES."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from gpumond.model.errors import SettingError
from gpumond.model.samples import Gpu


@dataclass(frozen=True)
class CudaVisible:
    """The GPUs that a CUDA program would see. NVML ignores CUDA_VISIBLE_DEVICES."""

    entries: Sequence[str]
    in_bus_order: bool

    @classmethod
    def from_environ(cls, environ: Mapping[str, str]) -> "CudaVisible | None":
        if (text := environ.get("CUDA_VISIBLE_DEVICES")) is None:
            return None
        entries = [entry.strip() for entry in text.split(",")]
        return cls(entries, environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID")

    def among(self, gpus: Sequence[Gpu]) -> tuple[Gpu, ...]:
        """The visible cards, or all if unsure: the report can still find the job's by UUID."""
        cards = _cards(gpus)
        # CUDA puts the fastest first, so its indices match NVML's only if all GPUs are alike.
        numbers_agree = self.in_bus_order or len({card.name for card in cards}) == 1
        seen: set[int] = set()
        for entry in self.entries:
            is_named = entry.isdecimal() or entry.startswith(("GPU-", "MIG-"))
            gpu = is_named and _find(int(entry) if entry.isdecimal() else entry, gpus)
            if (entry.startswith("MIG-") and not gpu) or (entry.isdecimal() and not numbers_agree):
                return cards
            if not gpu:
                break  # as CUDA does
            seen.add(gpu.index)
        if not seen:
            raise SettingError("CUDA_VISIBLE_DEVICES leaves the command no GPU.")
        return tuple(card for card in cards if card.index in seen)


Selection = tuple[int | str, ...] | CudaVisible | None
"""Indices and UUIDs of cards or MIG instances, or the starts of UUIDs. None is every GPU."""

_RANGE = re.compile(r"([0-9]{1,4})(?:-([0-9]{1,4}))?")
_UUID = re.compile(r"gpu-([0-9a-f][0-9a-f-]*)|([0-9a-f]{8}-[0-9a-f-]+)")
_MIG_UUID = re.compile(r"mig-([0-9a-f][0-9a-f-]*)")
_UUID_LENGTH = 40
_FORMS = "Give indices (0,1), a range (0-3), UUIDs or all"


def parse_selection(value: object) -> Selection:
    """From text, a number or a list of those. Raises ValueError."""
    items = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    text = re.sub(r"\s*-\s*", "-", ",".join(map(str, items))).lower()
    words = [word for word in re.split(r"[\s,]+", text) if word]
    if not words:
        raise ValueError(f"names no GPU. {_FORMS}")
    chosen = tuple(dict.fromkeys(gpu for word in words if word != "all" for gpu in _expand(word)))
    return None if "all" in words else chosen


def select(selection: Selection, gpus: Sequence[Gpu], *, wait: bool = False) -> tuple[Gpu, ...]:
    """The selected cards, and those of the selected instances. `gpus` has both kinds.

    A missing card is an error, or else is watched and logged as down. It is watched if its UUID may
    be that of a card that does not answer, or if `wait` is set and a selected GPU is present.
    """
    cards = _cards(gpus)
    if selection is None:
        return cards
    if isinstance(selection, CudaVisible):
        return selection.among(gpus)
    found = {wanted: _find(wanted, gpus) for wanted in selection}
    indices = {gpu.index for gpu in found.values() if gpu}
    chosen = {card.index: card for card in cards if card.index in indices}
    allow_missing = wait and bool(chosen)
    silent = [card.index for card in cards if card.uuid is None]
    spare = (index for index in itertools.count(len(cards)) if index not in selection)
    for wanted in (wanted for wanted, gpu in found.items() if gpu is None):
        if isinstance(wanted, int) and allow_missing:
            chosen[wanted] = Gpu(wanted)
        elif isinstance(wanted, str) and wanted.startswith("MIG-"):
            if not silent:
                raise SettingError(
                    f"{wanted} not found; `gpumond status --json` and `nvidia-smi -L` give the "
                    "UUID of each MIG instance. Change --gpus."
                )
            chosen |= {index: Gpu(index) for index in silent}  # it may be on any of them
        elif isinstance(wanted, str) and len(wanted) == _UUID_LENGTH and (silent or allow_missing):
            index = silent.pop(0) if silent else next(spare)
            chosen[index] = Gpu(index, wanted)
        else:
            have = "only GPU 0" if len(cards) == 1 else f"0-{len(cards) - 1}"
            name = f"GPU {wanted}" if isinstance(wanted, int) else wanted
            raise SettingError(f"{name} not found; this machine has {have}. Change --gpus.")
    return tuple(gpu for _, gpu in sorted(chosen.items()))


def select_instances(selection: Selection, card: Gpu, instances: Sequence[Gpu]) -> Sequence[Gpu]:
    """Of one watched card: those that are named, or all if the card itself was selected."""
    if selection is None:
        return instances
    if isinstance(selection, CudaVisible):
        return [gpu for gpu in instances if _is_among(gpu, selection.entries)] or instances
    if _is_among(card, selection):
        return instances
    return [gpu for gpu in instances if _is_among(gpu, selection)]


def _cards(gpus: Sequence[Gpu]) -> tuple[Gpu, ...]:
    return tuple(gpu for gpu in gpus if gpu.instance is None)


def _is_among(gpu: Gpu, names: Iterable[int | str]) -> bool:
    return any(_is_named(gpu, name) for name in names if name != "")


def _is_named(gpu: Gpu, name: int | str) -> bool:
    instance = gpu.instance
    if isinstance(name, int):
        return instance is None and gpu.index == name
    if instance and "/" in name:  # the form of drivers before 470, which CUDA still takes
        ids = f"{instance.gpu_instance}/{instance.compute_instance}"
        return name == f"MIG-{instance.card_uuid}/{ids}"
    return gpu.uuid is not None and gpu.uuid.startswith(name)


def _expand(word: str) -> Iterator[int | str]:
    if match := _RANGE.fullmatch(word):
        first, last = int(match[1]), int(match[2] or match[1])
        if last < first:
            raise ValueError(f"has a range that runs backwards. Write {last}-{first}")
        yield from range(first, last + 1)
    elif match := _UUID.fullmatch(word):
        yield "GPU-" + (match[1] or match[2])
    elif match := _MIG_UUID.fullmatch(word):
        yield "MIG-" + match[1]
    else:
        raise ValueError(f"is not a list of GPUs. {_FORMS}")


def _find(wanted: int | str, gpus: Sequence[Gpu]) -> Gpu | None:
    found = [gpu for gpu in gpus if _is_named(gpu, wanted)]
    if len(found) > 1:
        raise SettingError(f"{wanted} is the start of {len(found)} UUIDs. Give more of it.")
    return found[0] if found else None

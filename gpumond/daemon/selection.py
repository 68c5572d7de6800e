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
        """The visible GPUs, or all if unsure: the report can still find the job's by UUID."""
        # CUDA puts the fastest first, so its indices match NVML's only if all GPUs are alike.
        numbers_agree = self.in_bus_order or len({gpu.name for gpu in gpus}) == 1
        seen: set[Gpu] = set()
        for entry in self.entries:
            if entry.startswith("MIG-") or (entry.isdecimal() and not numbers_agree):
                return tuple(gpus)
            is_named = entry.isdecimal() or entry.startswith("GPU-")
            gpu = is_named and _find(int(entry) if entry.isdecimal() else entry, gpus)
            if not gpu:
                break  # as CUDA does
            seen.add(gpu)
        if not seen:
            raise SettingError("CUDA_VISIBLE_DEVICES leaves the command no GPU.")
        return tuple(gpu for gpu in gpus if gpu in seen)


Selection = tuple[int | str, ...] | CudaVisible | None
"""Indices and UUIDs, or the starts of UUIDs. None is every GPU."""

_RANGE = re.compile(r"([0-9]{1,4})(?:-([0-9]{1,4}))?")
_UUID = re.compile(r"gpu-([0-9a-f][0-9a-f-]*)|([0-9a-f]{8}-[0-9a-f-]+)")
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
    """The selected GPUs. A missing one is an error, or else is watched and logged as down.

    It is watched if its UUID may be that of a GPU that does not answer, or if `wait` is set and
    at least one selected GPU is present.
    """
    if selection is None:
        return tuple(gpus)
    if isinstance(selection, CudaVisible):
        return selection.among(gpus)
    found = {wanted: _find(wanted, gpus) for wanted in selection}
    chosen = {gpu.index: gpu for gpu in found.values() if gpu}
    allow_missing = wait and bool(chosen)
    silent = [gpu.index for gpu in gpus if gpu.uuid is None]
    spare = (index for index in itertools.count(len(gpus)) if index not in selection)
    for wanted in (wanted for wanted, gpu in found.items() if gpu is None):
        if isinstance(wanted, int) and allow_missing:
            chosen[wanted] = Gpu(wanted)
        elif isinstance(wanted, str) and len(wanted) == _UUID_LENGTH and (silent or allow_missing):
            index = silent.pop(0) if silent else next(spare)
            chosen[index] = Gpu(index, wanted)
        else:
            have = "only GPU 0" if len(gpus) == 1 else f"0-{len(gpus) - 1}"
            name = f"GPU {wanted}" if isinstance(wanted, int) else wanted
            raise SettingError(f"{name} not found; this machine has {have}. Change --gpus.")
    return tuple(gpu for _, gpu in sorted(chosen.items()))


def _expand(word: str) -> Iterator[int | str]:
    if match := _RANGE.fullmatch(word):
        first, last = int(match[1]), int(match[2] or match[1])
        if last < first:
            raise ValueError(f"has a range that runs backwards. Write {last}-{first}")
        yield from range(first, last + 1)
    elif match := _UUID.fullmatch(word):
        yield "GPU-" + (match[1] or match[2])
    elif word.startswith("mig-"):
        raise ValueError("names a MIG instance. Give the card that it is on")
    else:
        raise ValueError(f"is not a list of GPUs. {_FORMS}")


def _find(wanted: int | str, gpus: Sequence[Gpu]) -> Gpu | None:
    if isinstance(wanted, int):
        found = [gpu for gpu in gpus if gpu.index == wanted]
    else:
        found = [gpu for gpu in gpus if gpu.uuid and gpu.uuid.startswith(wanted)]
    if len(found) > 1:
        raise SettingError(f"{wanted} is the start of {len(found)} UUIDs. Give more of it.")
    return found[0] if found else None

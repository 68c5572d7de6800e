"""Which GPUs to watch, as people type it."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

from gpumond.model.errors import SettingError
from gpumond.model.samples import Gpu

Selection = tuple[int | str, ...] | None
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


def select(selection: Selection, gpus: Sequence[Gpu], *, patient: bool = False) -> tuple[Gpu, ...]:
    """A GPU that is missing may be watched all the same, and is down until it comes.

    That is so for a UUID that may be a card's which does not answer; and, if `patient`, for any
    GPU so long as another that was asked for is here.
    """
    if selection is None:
        return tuple(gpus)
    found = {wanted: _find(wanted, gpus) for wanted in selection}
    chosen = {gpu.index: gpu for gpu in found.values() if gpu}
    patient = patient and bool(chosen)
    silent = [gpu.index for gpu in gpus if gpu.uuid is None]
    spare = (index for index in itertools.count(len(gpus)) if index not in selection)
    for wanted in (wanted for wanted, gpu in found.items() if gpu is None):
        if isinstance(wanted, int) and patient:
            chosen[wanted] = Gpu(wanted)
        elif isinstance(wanted, str) and len(wanted) == _UUID_LENGTH and (silent or patient):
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

"""Which GPUs to watch, as people type it."""

import re
from collections.abc import Iterable, Iterator, Sequence

from gpumond.model.errors import SettingError
from gpumond.model.samples import Gpu

Selection = tuple[int | str, ...] | None
"""Indices and UUIDs, or the starts of UUIDs. None is every GPU."""

_RANGE = re.compile(r"([0-9]{1,4})(?:-([0-9]{1,4}))?")
_UUID = re.compile(r"gpu-([0-9a-f][0-9a-f-]*)|([0-9a-f]{8}-[0-9a-f-]+)")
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


def select(selection: Selection, gpus: Sequence[Gpu]) -> tuple[Gpu, ...]:
    if selection is None:
        return tuple(gpus)
    chosen = {_find(wanted, gpus) for wanted in selection}
    return tuple(gpu for gpu in gpus if gpu in chosen)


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


def _find(wanted: int | str, gpus: Sequence[Gpu]) -> Gpu:
    if isinstance(wanted, int):
        found = [gpu for gpu in gpus if gpu.index == wanted]
    else:
        found = [gpu for gpu in gpus if gpu.uuid and gpu.uuid.startswith(wanted)]
    if len(found) == 1:
        return found[0]
    if found:
        raise SettingError(f"{wanted} is the start of {len(found)} UUIDs. Give more of it.")
    have = "only GPU 0" if len(gpus) == 1 else f"0-{len(gpus) - 1}"
    name = f"GPU {wanted}" if isinstance(wanted, int) else wanted
    raise SettingError(f"{name} not found; this machine has {have}. Change --gpus.")

"""How many samples a batch holds, going by shapes alone, so that nothing waits for the GPU."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from gpumond.client.cuda.torch_calls import loaded_torch

_MAX_DEPTH = 4


def batch_size_of(loader: Any) -> int | None:
    """How many samples a DataLoader puts in a full batch, if it says."""
    sampler = getattr(loader, "batch_sampler", None)
    is_plain = isinstance(sampler, loaded_torch().utils.data.BatchSampler)
    size = getattr(sampler if is_plain else loader, "batch_size", None)
    # With a size of 1, the data set often makes the batches.
    return size if isinstance(size, int) and size > 1 else None


def samples_in(batch: Any, full: int | None) -> int | None:
    """The first tensor's length, unless that is something else than a batch of `full` at most.

    It can be the channels of the first image in a list, the nodes of all graphs, or time.
    """
    first = batch[0] if type(batch) is list and batch else batch
    if full is not None and type(first) is loaded_torch().Tensor and first.shape[:1] == (full,):
        return full  # the usual case, at a tenth of the cost
    if isinstance(graphs := getattr(batch, "num_graphs", None), int):
        return graphs
    parts = list(_parts(batch))
    lengths = [part.shape[0] for part in parts if getattr(part, "shape", None)]
    lists = [len(part) for part in parts[1:] if isinstance(part, list | tuple)]
    found = next(iter(lengths or _lengths_of_plain(batch, lists)), None)
    if full is None:
        return found
    is_packed = found == 1 and isinstance(batch, Mapping) and _is_packed(batch)
    if found is None or found > full or full in lengths or full in lists or is_packed:
        return full
    return int(found)


def _lengths_of_plain(batch: Any, lists: list[int]) -> list[int]:
    """Without tensors, a batch is a list of samples, or has a list for each of their fields."""
    if isinstance(batch, list | tuple) and batch and not isinstance(batch[0], list | tuple):
        return [len(batch)]
    return lists


def _is_packed(batch: Mapping[str, Any]) -> bool:
    """Sequences without padding come as one row."""
    return "position_ids" in batch and "attention_mask" not in batch


def _parts(value: Any, depth: int = 0) -> Iterator[Any]:
    """`value` and what is in it. The first few items of a list stand for all."""
    yield value
    inner: list[Any] = []
    if isinstance(value, Mapping):
        inner = list(value.values())
    elif isinstance(value, list | tuple):
        inner = list(value[:4])
    elif dataclasses.is_dataclass(value):
        inner = [getattr(value, each.name, None) for each in dataclasses.fields(value)]
    for item in inner if depth < _MAX_DEPTH else ():
        yield from _parts(item, depth + 1)

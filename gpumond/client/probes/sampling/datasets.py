"""Giving a data set's time to the data set, when the sample lands just after it.

Python lets go of the GIL only at calls and at the ends of loops. After a `__getitem__` that ends
in long work, such as `item in some_list`, the first of those is in torch's loop over a batch.
"""

import inspect
import linecache
from pathlib import PurePath
from typing import Any

from gpumond.client.cuda.torch_calls import dataset_of
from gpumond.client.probes.workers import is_own_file
from gpumond.model.locations import Location
from gpumond.model.probes import Stack

_FILES = (("data", "_utils", "fetch.py"), ("utils", "data", "dataset.py"))
_LOOPS = ("fetch", "__getitems__", "<listcomp>")
_METHODS = ("__getitems__", "__getitem__", "__next__", "__iter__")


def in_dataset(stack: Stack, innermost: Location, method: Location | None) -> Stack:
    """A stack that stands in that loop, as if it stood in the data set's `method`."""
    is_in_loop = innermost.function in _LOOPS and PurePath(innermost.file).parts[-3:] in _FILES
    if method is None or not is_in_loop:
        return stack
    if "collate_fn" in linecache.getline(innermost.file, innermost.line):
        return stack  # a collate function written in C has no frame of its own
    return stack._replace(own=(method, *stack.own), library="", innermost="", call="")


def sample_method(iterator: Any) -> Location | None:
    """The first line of the method that gives a loader's samples, if that is the user's own."""
    dataset = dataset_of(iterator)
    for name in _METHODS:
        method = getattr(type(dataset), name, None)
        if inspect.isfunction(method) and is_own_file((code := method.__code__).co_filename):
            return Location(code.co_filename, code.co_firstlineno, code.co_name)
    return None

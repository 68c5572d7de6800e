"""Finding attention that runs as separate kernels: a product, a softmax, and another product.

It goes by the order of the work on a stream, so it needs no shapes and sees into CUDA graphs.
"""

import itertools
import re
from collections.abc import Iterator, Sequence

from gpumond.report.analyse.capture.classes import is_unaligned
from gpumond.report.analyse.capture.work import PRODUCT_CLASSES, Work, grouped

_SOFTMAX = re.compile(r"softmax|^aten::exp_?$", re.IGNORECASE)
# What a classifier's last layer, or a router, has beside its softmax.
_OF_NO_ATTENTION = re.compile(r"log_?softmax|nll_loss|topk|multi_tensor_apply", re.IGNORECASE)
_MOST_KERNELS_BETWEEN = 16


def unfused_attention(works: Sequence[Work]) -> list[Work]:
    """The products, and all that is done to the scores between them."""
    found: dict[Work, None] = {}
    for on_stream in grouped(works, lambda work: work.stream).values():
        runs = _runs(on_stream)
        for before, between, after in zip(runs, runs[1:], runs[2:], strict=False):
            if _is_attention(before[-1], between, after[0]):
                products = [*_leading(before[::-1]), *_leading(after)]
                found.update(dict.fromkeys([*between, *products]))
    return list(found)


def is_softmax(work: Work) -> bool:
    return _SOFTMAX.search(work.name) is not None


def _runs(works: Sequence[Work]) -> list[list[Work]]:
    """Products and other work, in turns."""
    kept = (work for work in works if not _is_bookkeeping(work))
    runs = itertools.groupby(kept, lambda work: work.work_class in PRODUCT_CLASSES)
    return [list(run) for _, run in runs]


def _is_bookkeeping(work: Work) -> bool:
    """Clearing a workspace or, on the CPU, views and operators that only call another."""
    if work.kernel:
        return work.kernel.startswith("Memset")
    return work.work_class == "other" or work.name in ("aten::matmul", "aten::linear")


def _is_attention(first: Work, between: Sequence[Work], second: Work) -> bool:
    if not (_may_be_batched(first) and _may_be_batched(second)):
        return False
    if first.call is None and len(between) > _MOST_KERNELS_BETWEEN:
        return False
    if any(_OF_NO_ATTENTION.search(work.name + work.kernel) for work in between):
        return False
    return any(map(is_softmax, between))


def _may_be_batched(work: Work) -> bool:
    if work.work_class != "matmul":
        return False
    return work.call is None or "bmm" in (work.call.counted or work.call).event.name


def _leading(products: Sequence[Work]) -> Iterator[Work]:
    """Backward has two products on each side. With no operator, like kernels tell the second."""
    yield products[0]
    for work in products[1:2]:
        if _may_be_batched(work) and (work.call or is_unaligned(work.kernel, None)):
            yield work

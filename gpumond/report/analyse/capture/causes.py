"""The known causes of slow kernels: which work each slows, and what removing it would save."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from gpumond.model.captures import Cause, SlowWork
from gpumond.report.analyse.capture.attention import is_softmax, unfused_attention
from gpumond.report.analyse.capture.classes import is_unaligned, short_name
from gpumond.report.analyse.capture.flops import product_of
from gpumond.report.analyse.capture.peaks import peak_tflops
from gpumond.report.analyse.capture.work import (
    PRODUCT_CLASSES,
    Work,
    as_operator,
    dearest_groups,
    operator_key,
    total_ms,
)
from gpumond.report.read.traces import Card

_SHORTEST_KERNEL_US = 3.0  # no remedy makes one shorter than this
_FIRST_WITH_TENSOR_CORES, _HOPPER = 7, 9
_NARROW = 32  # a product with such a side waits for memory, whichever kernel runs it
_ALIGNED = 8
_CHANNELS_TO_FILL_A_CARD = 128

# How many times as fast the work runs without the cause. docs/capture.md gives the grounds.
_HALF_OVER_FP32_AT_MOST, _HALF_OVER_FP32_IF_UNKNOWN = 10.0, 4.0
_HALF_OVER_TF32 = 2.0
_ALIGNED_FROM_HOPPER, _ALIGNED_BEFORE_HOPPER = 4.0, 2.0
_CHANNELS_LAST = 1.7
_FUSED = 2.0

_TRANSPOSE = re.compile(r"nchwToNhwc|nhwcToNchw")
_NCHW_NORM = re.compile(
    r"batch_norm_(backward|collect_statistics|transform_input)_kernel|bn_[fb]w_\w*1C11"
)
_FP32_ATTENTION = re.compile(r"fmha_cutlass[FB]_f32")
_ALREADY_FUSED = re.compile(r"^triton_|multi_tensor_apply|^Mem|^aten::_fused_")

Savings = Mapping[Work, float]
"""The work that a cause slows, and by how many µs."""


def slow_work(works: Sequence[Work], card: Card) -> Iterator[SlowWork]:
    """No work is counted twice: it goes to the first cause that explains it."""
    for cause, find in _FINDERS.items():
        if savings := find(works, card):
            yield _summed(cause, savings, card)
            works = [work for work in works if work not in savings]


def _attention(works: Sequence[Work], card: Card) -> Savings:
    """A fused kernel takes about as long as the products alone, had they aligned rows."""
    found = unfused_attention(works)
    savings = {work: 0.0 if work.work_class == "matmul" else work.us for work in found}
    return savings | dict(_unaligned(found, card))


def _fp32(works: Sequence[Work], card: Card) -> Savings:
    if not _has_tensor_cores(card):
        return {}
    half, fp32 = peak_tflops(card.name, "half"), peak_tflops(card.name, "fp32")
    speedup = _HALF_OVER_FP32_IF_UNKNOWN
    if half and fp32:
        speedup = min(half / fp32, _HALF_OVER_FP32_AT_MOST)
    slow = _products_in("fp32", works)
    if total_ms(slow) > total_ms(_products_in("tf32", works)):  # autocast would speed that up too
        slow += [work for work in works if _FP32_ATTENTION.search(work.kernel)]
    return {work: _saving(work, speedup) for work in slow}


def _tf32(works: Sequence[Work], card: Card) -> Savings:
    return {work: _saving(work, _HALF_OVER_TF32) for work in _products_in("tf32", works)}


def _products_in(precision: str, works: Iterable[Work]) -> list[Work]:
    products = (work for work in works if work.work_class in PRODUCT_CLASSES)
    return [work for work in products if work.precision == precision]


def _unaligned(works: Sequence[Work], card: Card) -> Savings:
    """torch.compile pads the matrices itself, and then the cost is that of the copies."""
    if not _has_tensor_cores(card):
        return {}
    speedup = _ALIGNED_BEFORE_HOPPER
    if (card.generation or 0) >= _HOPPER:
        speedup = _ALIGNED_FROM_HOPPER
    savings = {}
    for work in works:
        if work.work_class == "matmul" and is_unaligned(work.kernel, work.inputs.dtype):
            product = product_of(work.name, work.inputs)
            if product is None or min(product[1:]) >= _NARROW:
                savings[work] = _saving(work, speedup)
        elif work.kernel and _padded_sizes(work):
            savings[work] = work.us
    return savings


def _padded_sizes(work: Work) -> set[int]:
    """Of a copy between a matrix and its padded twin, the sizes before the padding."""
    if work.name != "aten::copy_" and not re.match(r"triton_poi_\w*(mm|pad)", work.name):
        return set()
    sizes = {size for shape in work.inputs.shapes for size in shape[-2:]}
    widths = sizes.union(*work.inputs.strides)
    odd = (size for size in sizes if size % _ALIGNED and size > 16 * _NARROW)
    return {size for size in odd if size + -size % _ALIGNED in widths}


def _layout(works: Sequence[Work], card: Card) -> Savings:
    """cuDNN transposes around each convolution. Some kernels are slower in NCHW as well."""
    savings = {work: work.us for work in works if _TRANSPOSE.search(work.kernel)}
    if not savings:
        return {}
    for work in works:
        if _NCHW_NORM.search(work.kernel):
            savings[work] = _saving(work, _CHANNELS_LAST / _filled_share(work))
        elif "conv_depthwise2d" in work.kernel:
            savings[work] = _saving(work, _CHANNELS_LAST)
    return savings


def _filled_share(norm: Work) -> float:
    """In NCHW, batch norm sums each channel in one block, so a few leave most SMs idle."""
    image = next(iter(norm.inputs.shapes), ())
    if len(image) < 2 or "transform_input" in norm.kernel:
        return 1.0
    return min(max(image[1], 1) / _CHANNELS_TO_FILL_A_CARD, 1.0)


def _elementwise(works: Sequence[Work], card: Card) -> Savings:
    return {
        work: work.us * (1 - 1 / _FUSED)
        for work in works
        if work.work_class in ("elementwise", "copy")
        and not (work.place.is_compiled or _ALREADY_FUSED.search(work.kernel or work.name))
    }


_FINDERS: dict[Cause, Callable[[Sequence[Work], Card], Savings]] = {
    "unfused_attention": _attention,
    "fp32": _fp32,
    "unaligned": _unaligned,
    "memory_layout": _layout,
    "tf32": _tf32,
    "unfused_elementwise": _elementwise,
}


def _has_tensor_cores(card: Card) -> bool:
    return card.generation is None or card.generation >= _FIRST_WITH_TENSOR_CORES


def _saving(work: Work, speedup: float) -> float:
    return max(work.us - max(work.us / speedup, _SHORTEST_KERNEL_US), 0.0)


def _summed(cause: Cause, savings: Savings, card: Card) -> SlowWork:
    telling = list(savings)
    if cause == "unfused_attention":
        telling = list(filter(is_softmax, telling))
    elif cause == "fp32":
        telling = _products_in("fp32", telling)
    elif cause == "memory_layout":
        telling = [work for work in telling if _TRANSPOSE.search(work.kernel)]
    elif cause == "unaligned":  # a plain copy is charged to the line that uses the result
        telling = [work for work in telling if work.name != "aten::copy_"] or telling
    named = _to_name(telling)
    return SlowWork(
        cause,
        ms=total_ms(savings),
        saving_ms=sum(savings.values()) / 1e3,
        operator=as_operator(named, card.name),
        kernel=short_name(dearest_groups(named, lambda work: work.kernel)[0][0].kernel),
        dimensions=_odd_dimensions(savings) if cause == "unaligned" else (),
        called_as=named[0].call.called_as if named[0].call else None,
    )


def _to_name(works: Sequence[Work]) -> list[Work]:
    """The dearest forward operator of the dearest place."""
    placed = [work for work in works if work.place.location or work.place.module]
    at_place = dearest_groups(placed or works, lambda work: work.place[:2])[0]
    forward = [work for work in at_place if not work.place.is_backward]
    return dearest_groups(forward or at_place, operator_key)[0]


def _odd_dimensions(savings: Savings) -> tuple[int, ...]:
    """The rows of a forward product are its batch, which may be odd at no cost."""
    times_us: Counter[int] = Counter()
    forward = [work for work in savings if not work.place.is_backward]
    for work in savings:
        sizes = _padded_sizes(work)
        product = product_of(work.name, work.inputs)
        if product and not (forward and work.place.is_backward):
            sizes = {size for size in (product.inner, product.columns) if size % _ALIGNED}
        times_us.update(dict.fromkeys(sizes, round(work.us)))
    dearest = times_us.most_common(3)
    return tuple(size for size, us in dearest if us >= dearest[0][1] / 10)

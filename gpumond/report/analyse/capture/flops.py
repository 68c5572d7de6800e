"""The floating-point operations of a call, from its shapes. A multiply-add counts as two."""

import functools
import itertools
import math
import re
from typing import NamedTuple

from gpumond.report.read.traces import Inputs

# Where the two matrices are among the arguments.
_LEFT_MATRIX = {
    "aten::mm": 0,
    "aten::bmm": 0,
    "aten::_scaled_mm": 0,
    "aten::_int_mm": 0,
    "aten::addmm": 1,
    "aten::addmm_": 1,
    "aten::_addmm_activation": 1,
    "aten::baddbmm": 1,
    "aten::baddbmm_": 1,
}
_FUSED_ATTENTION = re.compile(r"aten::_scaled_dot_product_(flash|efficient|cudnn)_attention")
_ATTENTION_BACKWARD = 2.5  # four products for the forward's two, and the scores once more


class Product(NamedTuple):
    """A batch of (rows x inner) times (inner x columns)."""

    batch: int
    rows: int
    inner: int
    columns: int


def product_of(name: str, inputs: Inputs) -> Product | None:
    if name not in _LEFT_MATRIX:
        return None
    matrices = inputs.shapes[_LEFT_MATRIX[name] :][:2]
    if len(matrices) < 2 or min(map(len, matrices)) < 2:
        return None
    left, right = matrices
    return Product(math.prod(left[:-2]), left[-2], left[-1], right[-1])


@functools.lru_cache(maxsize=8192)
def flops_of(name: str, inputs: Inputs) -> float | None:
    """None for other operators, and where the trace lacks an argument that the count needs."""
    try:
        if product := product_of(name, inputs):
            return 2.0 * math.prod(product)
        if name == "aten::convolution":
            return _convolution(inputs)
        if name == "aten::convolution_backward":
            return _convolution_backward(inputs)
        if _FUSED_ATTENTION.match(name):
            return _attention(inputs, is_backward=name.endswith("backward"))
    except (ArithmeticError, IndexError, ValueError):
        return None
    return None


def _convolution(inputs: Inputs) -> float:
    image, weight = inputs.shapes[:2]
    sizes = list(image[2:])
    if inputs.values[6] != "True":  # a transposed one works once for each place of its input
        settings = (itertools.cycle(_numbers(text)) for text in inputs.values[3:6])
        sizes = [
            (size + 2 * padding - dilation * (width - 1) - 1) // stride + 1
            for size, width, stride, padding, dilation in zip(
                sizes, weight[2:], *settings, strict=False
            )
        ]
    return 2.0 * image[0] * math.prod(sizes) * math.prod(weight)


def _convolution_backward(inputs: Inputs) -> float:
    gradient, image, weight = inputs.shapes[:3]
    places = image if inputs.values[7] == "True" else gradient
    wanted = inputs.values[10].split(",")[:2]  # the gradients of the input and the weight
    count = sum("True" in each for each in wanted)
    return 2.0 * count * places[0] * math.prod(places[2:]) * math.prod(weight)


def _attention(inputs: Inputs, is_backward: bool) -> float:
    query, key, value = inputs.shapes[is_backward:][:3]
    flops = 2.0 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])
    # In every variant, is_causal is the first flag after the probability of dropout.
    later = itertools.dropwhile(lambda text: "." not in text, inputs.values)
    if next((text for text in later if text in ("True", "False")), None) == "True":
        flops /= 2
    return flops * _ATTENTION_BACKWARD if is_backward else flops


def _numbers(text: str) -> list[int]:
    return [int(each) for each in text.strip("[]").split(",")]

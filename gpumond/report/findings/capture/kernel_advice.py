"""The words for each cause of slow kernels."""

from collections.abc import Callable
from dataclasses import dataclass, field

from gpumond.model.captures import Capture, Cause, Operator, SlowWork
from gpumond.model.printing import units

_WIDE = 512  # from here on, a multiple of 64 costs little more memory than one of 8


@dataclass(frozen=True)
class Wording:
    title: str
    work: str  # the start of a sentence that ends with the time taken
    evidence: list[str]
    advice: str
    cost_lead: str = "about "
    figures: dict[str, float | None] = field(default_factory=dict)


def wording_of(slow: SlowWork, capture: Capture) -> Wording:
    return _WORDINGS[slow.cause](slow, capture)


def at_place(operator: Operator) -> str:
    """Such as " at model.py:41 (Block/Linear)". Empty if neither is known."""
    if operator.location and operator.module:
        return f" at {operator.location} ({operator.module})"
    if operator.location:
        return f" at {operator.location}"
    return f" in {operator.module}" if operator.module else ""


def _most(operator: Operator) -> str:
    return f", most of all{at_place(operator)}" if operator.place else ""


def _example(slow: SlowWork) -> list[str]:
    operator = slow.operator
    if operator.name == slow.kernel:
        return [f"One of the kernels is {slow.kernel}."]
    inputs = f" on {operator.inputs}" if operator.inputs else ""
    kernel = f", which runs {slow.kernel}" if slow.kernel else ""
    if operator.tflops and operator.peak_tflops and slow.cause == "unaligned":
        kernel += f" at {units.percent(operator.tflops / operator.peak_tflops)} of the card's peak"
    return [f"Among them is {operator.name}{inputs}{kernel}."]


def _fp32(slow: SlowWork, capture: Capture) -> Wording:
    return Wording(
        f"Products run in fp32, without the tensor cores{_most(slow.operator)}",
        "They take",
        _example(slow),
        'Run the forward pass under torch.autocast("cuda", torch.bfloat16); before Ampere, use '
        'float16 and a GradScaler. To stay in fp32, torch.set_float32_matmul_precision("high") '
        "gains a good part of it from Ampere on.",
    )


def _tf32(slow: SlowWork, capture: Capture) -> Wording:
    return Wording(
        f"Products run in TF32{_most(slow.operator)}",
        "They take",
        _example(slow),
        'If the model allows it, torch.autocast("cuda", torch.bfloat16) halves their time, and '
        "speeds the other kernels up too.",
    )


def _unaligned(slow: SlowWork, capture: Capture) -> Wording:
    place = at_place(slow.operator)
    if not slow.dimensions:
        return Wording(
            f"A dimension that is no multiple of 8 misses the fast kernels{place}",
            "The products with it take",
            [*_example(slow), "The trace has no shapes for them."],
            "Pad the vocabulary, or whichever layer has such a width, to a multiple of 64. A trace "
            "with shapes, and without CUDA graphs, tells which.",
        )
    size = slow.dimensions[0]
    paddings = units.listed([f"{each:,} to {_padded(each):,}" for each in slow.dimensions])
    title = f"A dimension of {size:,} misses the fast kernels{place}"
    work = "The products with it take"
    if slow.operator.work_class != "matmul":
        title = f"A dimension of {size:,} is padded anew in every step{place}"
        work = "The copies that torch.compile adds for that take"
    return Wording(
        title,
        work,
        [*_example(slow), "The fast kernels need a multiple of 8."],
        f"Pad {paddings} where the layer is made. Extra words of a vocabulary just go unused.",
        figures={"dimension": size, "pad_to": _padded(size)},
    )


def _padded(size: int) -> int:
    return size + -size % (64 if size >= _WIDE else 8)


def _memory_layout(slow: SlowWork, capture: Capture) -> Wording:
    return Wording(
        f"Convolutions get their tensors in the slow NCHW layout{_most(slow.operator)}",
        "Transposing to NHWC and back, and the kernels that are slower in NCHW, take",
        _example(slow),
        "Move the model and each batch with .to(memory_format=torch.channels_last). If they are "
        "already, look for a .contiguous() or a layer that turns them back.",
    )


def _unfused_attention(slow: SlowWork, capture: Capture) -> Wording:
    advice = (
        "Call torch.nn.functional.scaled_dot_product_attention, with is_causal=True in place of a "
        'causal mask. For a Hugging Face model, pass attn_implementation="sdpa".'
    )
    if slow.called_as == "aten::scaled_dot_product_attention":
        advice = (
            "scaled_dot_product_attention has fallen back to its plain version. Call it under "
            "torch.nn.attention.sdpa_kernel(SDPBackend.FLASH_ATTENTION), and torch says why."
        )
    elif "MultiheadAttention" in (slow.operator.module or ""):
        advice = "Call nn.MultiheadAttention with need_weights=False."
    return Wording(
        f"Attention is not fused{at_place(slow.operator)}",
        "Its products, its softmax and the other passes over the scores take",
        _example(slow),
        advice,
    )


def _unfused_elementwise(slow: SlowWork, capture: Capture) -> Wording:
    return Wording(
        f"Much of the work is elementwise, which compiling would fuse{_most(slow.operator)}",
        "Elementwise operators and copies outside compiled code take",
        _example(slow),
        "Try torch.compile on the model and its loss.",
    )


def _exposed_communication(slow: SlowWork, capture: Capture) -> Wording:
    hidden = 1 - slow.ms / (capture.communication_ms or slow.ms)
    return Wording(
        f"The GPU waits for communication{_most(slow.operator)}",
        "With nothing else running beside them, collectives take",
        [
            f"Other work hides {units.percent(max(hidden, 0.0))} of their time.",
            f"The longest is {slow.kernel}. Its time includes the wait for the slowest rank.",
        ],
        "See first whether one rank is late. Otherwise overlap it with compute (async_op=True, "
        "prefetching, smaller DDP buckets), or send less: no_sync() while gradients accumulate, "
        "bfloat16 gradients, a larger batch for each rank.",
        cost_lead="up to ",
    )


_WORDINGS: dict[Cause, Callable[[SlowWork, Capture], Wording]] = {
    "fp32": _fp32,
    "tf32": _tf32,
    "unaligned": _unaligned,
    "memory_layout": _memory_layout,
    "unfused_attention": _unfused_attention,
    "unfused_elementwise": _unfused_elementwise,
    "exposed_communication": _exposed_communication,
}

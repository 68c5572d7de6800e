"""What the names of operators and kernels tell about their work."""

import functools
import re

from gpumond.model.captures import WorkClass

_Patterns = list[tuple[WorkClass, re.Pattern[str]]]
_LONGEST_NAME = 120


def _patterns(*pairs: tuple[WorkClass, str]) -> _Patterns:
    return [(work_class, re.compile(pattern, re.IGNORECASE)) for work_class, pattern in pairs]


# In both lists the first match counts.
_OF_OPERATORS = _patterns(
    ("elementwise", r"^(CompiledFunction|Torch-Compiled Region)"),  # on the CPU, fused loops
    ("communication", r"^(gloo:|c10d::|_c10d_functional::)"),
    ("attention", r"::\w*attention"),
    ("convolution", r"::\w*conv(olution|\dd|_)"),
    ("matmul", r"::_?(mm|addmm|bmm|baddbmm|addbmm|mv|addmv|dot|matmul|linear)_?$"),
    ("matmul", r"::_(scaled|int|grouped)_mm|::_addmm_activation|::\w*(rnn|lstm|gru)(_|$)"),
    ("copy", r"::(copy_|_to_copy|to|clone|contiguous|_?cat|stack|_local_scalar_dense)$"),
    ("elementwise", r"::\w*(norm|softmax|dropout|_loss|_foreach_|_fused_(adam|sgd))"),
    (
        "elementwise",
        r"::(r?sub|add|mul|div|neg|abs|pow|exp|log|r?sqrt|reciprocal|sin|cos|erf|tanh|sigmoid"
        r"|(leaky_)?relu|[gs]?elu|silu|mish|softplus|hard\w+|threshold|clamp\w*|where|lerp"
        r"|addc(mul|div)|(masked_)?fill|zero|sum|mean|var|std|a?(max|min)|eq|ne|[lg][te]"
        r"|bernoulli)(_backward)?_?$",
    ),
)
_OF_KERNELS = _patterns(
    ("communication", r"^(void )?[nr]ccl|multimem_all|_shot_all_reduce"),
    ("elementwise", r"^triton_(poi|red|per|for)_|^triton_+\d"),
    ("copy", r"^mem(cpy|set)|copy_kernel|CatArray|nchwToNhwc|nhwcToNchw"),
    ("attention", r"flash|fmha|sdpa|attention|attn"),
    ("convolution", r"conv(?!ert)|fprop|dgrad|wgrad|winograd|scudnn|implicit_gemm"),
    ("matmul", r"gemm|gemv|nvjet|matmul|splitKreduce|^triton_tem_|^Cijk_"),
    ("elementwise", r"norm|softmax|dropout|nll_loss|GammaBeta|RowwiseMoments|bn_[fb]w"),
    ("other", r"index|scatter|gather|sort|embedding"),
    ("elementwise", r"elementwise|reduce_kernel|multi_tensor_apply"),
)
_HALF = re.compile(r"bf16|bfloat16|fp?16|half|h\d*gemm", re.IGNORECASE)
_TF32 = re.compile(r"tf32|tensorop_s1688|nvjet_(sm\d+_)?sss")
_PLAIN_CORES = re.compile(r"sgemm|ffma|scudnn|simt_s")
_ALIGNMENT = re.compile(r"_align(\d)(?!\d)")


@functools.lru_cache(maxsize=8192)
def class_of(operator: str | None, kernel: str | None) -> WorkClass:
    """The operator decides, if it is a known one."""
    of_kernel = _first_match(_OF_KERNELS, kernel)
    if of_kernel == "communication":
        return of_kernel
    return _first_match(_OF_OPERATORS, operator) or of_kernel or "other"


def _first_match(patterns: _Patterns, name: str | None) -> WorkClass | None:
    return next((kind for kind, pattern in patterns if name and pattern.search(name)), None)


@functools.lru_cache(maxsize=8192)
def precision_of(kernel: str, dtype: str | None) -> str | None:
    """In what a product's kernel computes: "half", "tf32" or "fp32". None if that is unknown."""
    if dtype in ("float16", "bfloat16") or _HALF.search(kernel):
        return "half"
    if _TF32.search(kernel):
        return "tf32"
    return "fp32" if _PLAIN_CORES.search(kernel) else None


@functools.lru_cache(maxsize=8192)
def is_unaligned(kernel: str, dtype: str | None) -> bool:
    """The fast kernels need rows of a multiple of 16 bytes. cuBLAS names what it uses instead."""
    precision = precision_of(kernel, dtype)
    if precision == "half" and _PLAIN_CORES.search(kernel):
        return True
    alignment = _ALIGNMENT.search(kernel)
    needed = {"half": 8, "tf32": 4}.get(precision or "", 0)
    return alignment is not None and int(alignment[1]) < needed


@functools.lru_cache(maxsize=8192)
def short_name(kernel: str) -> str:
    """Without namespaces and arguments. torch's general kernels keep the name of their functor."""
    if kernel.startswith("Mem"):
        return kernel
    plain = kernel.removeprefix("void ").replace("(anonymous namespace)::", "")
    name = re.split(r"[<(]", plain, maxsplit=1)[0].rpartition("::")[2] or plain
    if wrapped := re.search(r"::Kernel\d?<(\w+)>", plain):
        name = wrapped[1]
    elif functor := re.search(r"::(\w+Functor\w*|\w+_kernel_(cuda|impl)|\w+_scalar)\b", plain):
        name = f"{name}<{functor[1]}>"
    return name[:_LONGEST_NAME]

"""Reading the names that torch gives to Python calls, and telling the user's from a library's."""

import functools
import re
import sys
from typing import NamedTuple

from gpumond.model.locations import FRAMEWORKS, Location

_MODULE_PREFIX = "nn.Module: "
_FRAME = re.compile(r"(.*)\((\d{1,9})\): (.*)", re.DOTALL)
_BUILT_IN = re.compile(r"<built-in (?:method|function) (\S+?)(?: of .*)?>")
_INSTALLED = re.compile(r"(site|dist)-packages/|/lib/python3[.\d]*/|torchinductor_")
# torch cuts the entries of sys.path off each file, so only its name tells an installed package.
_LIBRARIES = FRAMEWORKS | sys.stdlib_module_names | {
    "PIL", "apex", "bitsandbytes", "datasets", "diffusers", "einops", "fairscale", "fbgemm_gpu",
    "flash_attn", "functorch", "kornia", "liger_kernel", "megatron", "monai", "numpy",
    "opt_einsum", "pandas", "scipy", "sympy", "tensorboard", "tensordict", "torch_geometric",
    "torchao", "torchaudio", "torchmetrics", "torchrec", "transformer_engine", "triton",
    "typing_extensions", "xformers",
}  # fmt: skip


class Frame(NamedTuple):
    title: str | None  # None for a hook of ours, which the program does not know it calls
    own: Location | None = None  # if it is the user's code
    module: str | None = None  # if it is the call of an nn.Module


@functools.lru_cache(maxsize=8192)
def frame_named(name: str) -> Frame:
    if name.startswith(_MODULE_PREFIX):
        module = re.sub(r"_\d+$", "", name.removeprefix(_MODULE_PREFIX))
        return Frame(module, module=module)
    if built_in := _BUILT_IN.fullmatch(name):
        return Frame(f"{built_in[1]}()")
    location = location_named(name)
    if location is None:
        return Frame(name)
    if "gpumond/client/" in location.file.replace("\\", "/"):
        return Frame(None)
    return Frame(f"{location.function}()", location if _is_own(location.file) else None)


@functools.lru_cache(maxsize=8192)
def location_named(name: str) -> Location | None:
    """From a name such as "model.py(12): forward"."""
    match = _FRAME.fullmatch(name)
    if match is None or not match[1]:
        return None
    return Location(match[1], int(match[2]), match[3])


def _is_own(file: str) -> bool:
    file = file.replace("\\", "/")
    if file.startswith("<"):
        return file.startswith(("<stdin", "<ipython", "<python"))
    if _INSTALLED.search(file):
        return False
    return file.partition("/")[0].removesuffix(".py") not in _LIBRARIES

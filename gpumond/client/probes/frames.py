"""Telling the user's own code from libraries in a stack."""

import functools
import sysconfig
from collections.abc import Iterator
from pathlib import Path, PurePath
from types import FrameType

from gpumond.client.process.threads import Frame
from gpumond.model.locations import FRAMEWORKS, Location

_INSTALL_DIRECTORIES = ("site-packages", "dist-packages")
_STANDARD = "(standard)"
_GENERATED = ("<frozen", "<string>", "<eval_with_key", "<torch", "<attrs", "<decorator", "<@")
_OURS = Path(__file__).parents[2]
_CALLED_BY_A_TRAINER = ("training_step", "compute_loss")

_own_packages: set[str] = set()


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def location_of(frame: FrameType | Frame) -> Location:
    code = frame.f_code
    return Location(code.co_filename, frame.f_lineno or code.co_firstlineno, code.co_name)


def note_loop(frame: FrameType | None) -> None:
    """`frame` is at a step's edge. An installed package that holds the loop is the user's own."""
    for each in outwards(frame):
        _adopt(package_of(each.f_code.co_filename))


def is_own(frame: FrameType | Frame) -> bool:
    package = package_of(frame.f_code.co_filename)
    if frame.f_code.co_name in _CALLED_BY_A_TRAINER:
        _adopt(package)
    return package is None or package in _own_packages


def own_location(frame: FrameType | None) -> Location | None:
    """The innermost line of the user's own code in this stack."""
    return next(map(location_of, filter(is_own, outwards(frame))), None)


@functools.lru_cache(maxsize=8192)
def package_of(file: str) -> str | None:
    """The installed package that a file belongs to. None for one that is not installed."""
    path = PurePath(file)
    if path.is_relative_to(_OURS):
        return "gpumond"
    if any(part.startswith("torchinductor_") for part in path.parts):  # what the compiler wrote
        return "torch"
    for depth in reversed(range(len(path.parts) - 1)):
        if path.parts[depth] in _INSTALL_DIRECTORIES:
            return path.parts[depth + 1].removesuffix(".py")
    is_generated = file.startswith(_GENERATED)
    return _STANDARD if is_generated or path.is_relative_to(sysconfig.get_path("stdlib")) else None


def _adopt(package: str | None) -> None:
    if package is not None and package != _STANDARD and package not in FRAMEWORKS:
        _own_packages.add(package)

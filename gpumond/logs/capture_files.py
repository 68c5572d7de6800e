"""The files beside a run's log: requests for captures, and their traces."""

import contextlib
import dataclasses
import gzip
import json
import os
import re
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from gpumond.logs.records.typed import typed
from gpumond.model.captures import CaptureRequest

_TRACE = re.compile(r"capture-[0-9]+-[0-9a-f]+\.json\.gz")
_REQUEST = re.compile(r"capture-[0-9a-f]+\.request")
_DRAFT = ".draft"
_LONGEST_REQUEST = 4096
_CHUNK = 1 << 20  # zlib lets go of the GIL for each
_LEVEL = 3


def is_trace_name(name: str) -> bool:
    return _TRACE.fullmatch(name) is not None


def is_capture_file(name: str) -> bool:
    name = name.removesuffix(_DRAFT)
    return is_trace_name(name) or _REQUEST.fullmatch(name) is not None


def is_own(info: os.stat_result) -> bool:
    return not hasattr(os, "geteuid") or info.st_uid == os.geteuid()


def put_request(directory: Path, request: CaptureRequest) -> Path:
    """The file is gone once the run has taken it."""
    path = directory / f"capture-{request.name}.request"
    with _new_file(path, 0o600) as file:
        file.write(json.dumps(dataclasses.asdict(request)).encode())
    return path


def take_requests(directory: Path) -> Iterator[CaptureRequest]:
    """Those of this process's own user. Raises for one that is malformed."""
    try:
        names = os.listdir(directory)  # NFS would remember for a minute that a name is absent
    except OSError:  # the log's writer tells of that
        return
    for path in (directory / name for name in names if _REQUEST.fullmatch(name)):
        with contextlib.suppress(FileNotFoundError):  # it has been withdrawn
            info = path.lstat()
            if stat.S_ISREG(info.st_mode) and is_own(info):
                with path.open("rb") as file:
                    content = file.read(_LONGEST_REQUEST)
                path.unlink()
                yield typed(CaptureRequest, json.loads(content))


def store_trace(trace: Path, directory: Path, first_step: int, *, is_shared: bool) -> Path:
    """A trace holds the operators' scalar arguments, so in a shared log only its owner reads it."""
    path = directory / f"capture-{first_step}-{os.urandom(3).hex()}.json.gz"
    with (
        trace.open("rb") as source,
        _new_file(path, 0o600 if is_shared else 0o644) as file,
        gzip.GzipFile("", "wb", _LEVEL, file) as packed,
    ):
        shutil.copyfileobj(source, packed, _CHUNK)
    return path


@contextlib.contextmanager
def _new_file(path: Path, mode: int) -> Iterator[BinaryIO]:
    """It takes its name once it is whole."""
    draft = path.with_name(path.name + _DRAFT)
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
        draft.rename(path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()

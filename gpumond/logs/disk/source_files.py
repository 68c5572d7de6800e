"""The user's Python files. A log holds a digest of each, by which a report knows it again."""

import contextlib
import hashlib
from pathlib import Path

_LARGEST_BYTES = 4 << 20


def read_source(file: str) -> bytes | None:
    """None unless it is a plain Python file of a sane size."""
    with contextlib.suppress(OSError, ValueError):
        path = Path(file)
        if path.suffix == ".py" and path.is_file() and path.stat().st_size < _LARGEST_BYTES:
            return path.read_bytes()
    return None


def digest_of(source: bytes) -> str:
    return hashlib.sha256(source).hexdigest()[:16]

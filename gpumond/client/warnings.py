"""Warnings on stderr. Python's own would become errors in the loop under a warning filter."""

import contextlib
import sys
from collections.abc import Iterator

from gpumond.model.faults import Faults
from gpumond.model.printing.text import printable


def say(message: str) -> None:
    with contextlib.suppress(OSError, ValueError, AttributeError):  # closed, broken or None
        sys.stderr.write(f"gpumond: {printable(message)}\n")
        sys.stderr.flush()


class Warnings(Faults):
    """Says each kind of trouble once."""

    def __init__(self) -> None:
        super().__init__(say)

    def failed(self, doing: str, error: BaseException) -> None:
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        self.begin(doing, f"Cannot {doing} ({cause}). The program goes on without.")

    @contextlib.contextmanager
    def isolating(self, doing: str) -> Iterator[None]:
        """Keep a fault of ours from the program. Too slow for what every region does."""
        try:
            yield
        except Exception as error:  # noqa: BLE001
            self.failed(doing, error)

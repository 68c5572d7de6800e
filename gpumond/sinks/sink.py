"""The protocol that every output implements."""

from typing import Protocol

from gpumond.model.samples import Sample


class Sink(Protocol):
    def write(self, sample: Sample) -> None:
        """Take a sample without waiting: whatever can block belongs behind a bounded queue."""

    def close(self, timeout_s: float) -> None:
        """Flush what is queued, taking `timeout_s` at most."""

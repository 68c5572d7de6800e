"""The protocols that outputs implement."""

from typing import Protocol, runtime_checkable

from gpumond.model.samples import Incident, Sample


class Sink(Protocol):
    def write(self, sample: Sample) -> None:
        """Take a sample without waiting: whatever can block belongs behind a bounded queue."""

    def close(self, timeout_s: float) -> None:
        """Flush what is queued, taking `timeout_s` at most."""


@runtime_checkable
class IncidentSink(Protocol):
    def announce(self, incident: Incident) -> None:
        """Take an incident that belongs to no sample, such as a job's, without waiting."""

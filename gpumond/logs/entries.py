"""What a log holds: a header, then entries of scalars and notes.

Nothing changes an Entry or a Record. They are not frozen, since that makes each slow to create.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any, Literal

from gpumond.model.version import __version__

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Header:
    """The first record of every file, so that each can be read alone. Unused fields are None."""

    role: Literal["gpu", "host", "job", "command", "launcher"]
    host: str
    gpu_index: int | None = None
    gpu_uuid: str | None = None  # as NVML spells it: "GPU-" or "MIG-", then lower case
    gpu_name: str | None = None
    source: str | None = None
    interval_s: float | None = None
    job: str | None = None
    rank: int | None = None
    world_size: int | None = None
    pid: int | None = None
    card_uuid: str | None = None  # these three are of a MIG instance, whose index is its card's
    gpu_instance: int | None = None
    compute_instance: int | None = None
    format: int = FORMAT_VERSION
    writer: str = f"gpumond {__version__}"


@dataclass(frozen=True)
class Run:
    """One directory of event files, and the header that its next entries belong under."""

    path: PurePath  # below the log directory
    header: Header


@dataclass(slots=True)
class Record:
    """A JSON object for programs to read. TensorBoard ignores it."""

    kind: str
    data: Mapping[str, Any]


@dataclass(frozen=True)
class Text:
    """Markdown for TensorBoard's Text tab."""

    tag: str
    markdown: str


@dataclass(frozen=True)
class Layout:
    """TensorBoard's Custom Scalars tab: section title to chart title to the chart's tags."""

    sections: Mapping[str, Mapping[str, Sequence[str]]]


Note = Record | Text | Layout


@dataclass(slots=True)
class Entry:
    """All that is logged at one step. It reaches the disk whole or not at all."""

    step: int
    wall_time: float
    scalars: Mapping[str, float] = field(default_factory=dict)
    notes: Sequence[Note] = ()
    standing: Sequence[Note] = ()
    """Notes that stay true across steps: written when they change, and in each new file."""

    def records(self, kind: str) -> list[Mapping[str, Any]]:
        return [n.data for n in self.notes if isinstance(n, Record) and n.kind == kind]

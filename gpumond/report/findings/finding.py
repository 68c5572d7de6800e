"""What a rule gives, and the words that rules share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from gpumond.model import units
from gpumond.report.load.step_profile import Part


@dataclass(frozen=True)
class Cost:
    """What removing the cause is expected to save. What cannot be estimated is None."""

    text: str
    ms_per_step: float | None = None
    share: float | None = None  # of a step or, without steps, of the time that was watched

    @classmethod
    def of_step(cls, ms: float, step_ms: float) -> "Cost":
        share = ms / step_ms
        text = f"{units.millis(ms)} of each {units.millis(step_ms)} step ({units.percent(share)})"
        return cls(text, ms, share)


@dataclass(frozen=True)
class Finding:
    kind: str
    title: str
    evidence: Sequence[str]
    cost: Cost
    advice: str
    region: str | None = None
    rank: int | None = None
    gpu: str | None = None
    figures: Mapping[str, float | None] = field(default_factory=dict)
    weight: float | None = None
    """Its place in the ranking, as a share of the run's time. By default the cost's share."""
    explains: tuple[str, ...] = ()
    """Kinds of finding that are its effects, or its details, and so come after it."""


def own_code_of(part: Part) -> str:
    """A region's name for the time that none of the regions inside it took."""
    if part.site.kind == "step":
        return "the untimed part of the step" if part.children else "the step"
    return f"the untimed part of {quoted(part.path)}" if part.children else quoted(part.path)


def quoted(name: str) -> str:
    return f"'{name}'"

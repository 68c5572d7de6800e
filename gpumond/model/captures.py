"""The summary of a torch.profiler trace, and what is asked of a job and logged by it for one.

docs/capture.md states what each figure means. Times are totals over the whole capture. They are
the GPU's or, without one, the CPU's.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from gpumond.model.errors import SettingError
from gpumond.model.locations import Location

WorkClass = Literal[
    "matmul", "attention", "convolution", "elementwise", "copy", "communication", "other"
]
Cause = Literal[
    "fp32", "tf32", "unaligned", "memory_layout", "unfused_attention", "unfused_elementwise",
    "exposed_communication",
]  # fmt: skip
Shapes = tuple[tuple[int, ...], ...]

PROFILER_OVERHEAD = "(the profiler's own work)"
CAPTURE_VARIABLE = "GPUMOND_CAPTURE"  # how `gpumond run --capture` tells its command
DEFAULT_STEPS, MOST_STEPS = 3, 50


@dataclass(frozen=True)
class Operator:
    """The calls of one operator from one place. A kernel with no operator stands for itself."""

    name: str
    location: Location | None  # of backward work, that of its forward
    module: str | None  # the inner two, such as "Block/Linear". Without stacks, an annotation
    backward: bool
    work_class: WorkClass
    dtype: str | None
    shapes: Shapes  # those of its inputs that took the most time
    calls: int
    self_ms: float
    tflops: float | None  # achieved, in TFLOP/s
    peak_tflops: float | None  # the card's, in the precision that was used
    longest_ms: float | None = None  # of one call on the CPU, or of one kernel

    @property
    def place(self) -> str | None:
        return str(self.location) if self.location else self.module

    @property
    def inputs(self) -> str:
        """Such as "bfloat16 8192x768, 768x50257"."""
        shapes = ", ".join("x".join(map(str, shape)) for shape in self.shapes)
        return f"{self.dtype or ''} {shapes}".strip()


@dataclass(frozen=True)
class Line:
    """All the work that a line of the user's code caused, forward and backward."""

    location: Location
    ms: float


@dataclass(frozen=True)
class ClassTime:
    name: WorkClass
    ms: float


@dataclass(frozen=True)
class Gap:
    """The idle time during which the host was in one call."""

    call: str
    location: Location | None
    after_sync: str | None  # the call that had waited for the GPU to run empty, with its line
    ms: float
    count: int
    longest_ms: float

    @property
    def place(self) -> str:
        return f"{self.call} at {self.location}" if self.location else self.call

    @property
    def is_overhead(self) -> bool:
        return self.call == PROFILER_OVERHEAD


@dataclass(frozen=True)
class SlowWork:
    """The kernels that one cause slows, however little."""

    cause: Cause
    ms: float
    saving_ms: float  # estimated
    operator: Operator  # the one to name
    kernel: str  # the dearest one that shows the cause
    dimensions: tuple[int, ...] = ()  # those to pad, the dearest first
    called_as: str | None = None  # the outermost operator, which the program called


@dataclass(frozen=True)
class LineMemory:
    """The GPU memory in use that a line of the user's code allocated during a capture."""

    gpu: int
    location: Location | None  # None for older memory, and for what autograd allocated
    mib: float  # as backward began or, where that was not seen, between steps
    grown_mib_per_step: float


@dataclass(frozen=True)
class Capture:
    trace: str  # the file
    rank: int | None
    device: Literal["gpu", "cpu"]
    card: str | None
    steps: int | None
    duration_ms: float  # from the start of the first step to the end of the last, or of its work
    busy_ms: float  # in which any work ran
    span_ms: float | None  # from the first GPU activity to the last
    idle_ms: float | None  # within the span
    communication_ms: float | None
    exposed_communication_ms: float | None
    tflops: float | None  # over the whole duration
    peak_tflops: float | None  # the card's, in half precision
    lines_known: Literal["exact", "function", "none"]
    has_shapes: bool
    has_graphs: bool
    damaged_events: int
    classes: tuple[ClassTime, ...]
    operators: tuple[Operator, ...]  # all lists have the dearest first
    products: tuple[Operator, ...]  # those with known FLOPs, one for each shape
    lines: tuple[Line, ...]
    gaps: tuple[Gap, ...]
    slow_work: tuple[SlowWork, ...]
    # These are known only of a job's capture.
    first_step: int | None = None
    pause_ms: float | None = None
    memory: tuple[LineMemory, ...] = ()

    def per_step(self, ms: float) -> float:
        """A trace in which no steps were found counts as one."""
        return ms / (self.steps or 1)

    @property
    def step_ms(self) -> float:
        return self.per_step(self.duration_ms)

    @property
    def work_ms(self) -> float:
        """More than `busy_ms` where streams or threads work side by side."""
        return sum(each.ms for each in self.classes)

    @property
    def idle_share(self) -> float:
        """Of the duration, without the gaps that are plainly the profiler's."""
        overhead_ms = sum(gap.ms for gap in self.gaps if gap.is_overhead)
        return max(1 - (self.busy_ms + overhead_ms) / self.duration_ms, 0.0)

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> "Capture":
        """The reverse of `dataclasses.asdict`, also after a round through JSON."""
        return _made(cls, fields)  # type: ignore[no-any-return]


@dataclass(frozen=True)
class CaptureRequest:
    steps: int = DEFAULT_STEPS
    name: str | None = None  # which its answer repeats
    first_step: int | None = None  # None for as soon as can be
    turn_steps: int = 1  # a rank that is too late for that step takes one a multiple of this later

    def __post_init__(self) -> None:
        if type(self.steps) is not int or not 1 <= self.steps <= MOST_STEPS:
            raise SettingError(
                f"{self.steps!r} steps cannot be captured. Give a whole number from 1 to "
                f"{MOST_STEPS}; {DEFAULT_STEPS} are mostly enough."
            )


@dataclass(frozen=True)
class CaptureNote:
    """What a rank logs of a capture: once when its trace is stored, and once when analysed."""

    request: str | None = None
    problem: str | None = None  # why there is no trace, or no summary
    trace: str | None = None  # the name of a file beside the log
    first_step: int | None = None
    steps: int = 0
    pause_ms: float | None = None
    memory: tuple[LineMemory, ...] = ()
    summary: Capture | None = None
    cut_by: str | None = None  # why it has fewer steps than were asked for

    @property
    def which_steps(self) -> str:
        first = self.first_step or 0
        why = f" (no more, since {self.cut_by})" if self.cut_by else ""
        if self.steps == 1:
            return f"step {first:,}{why}"
        return f"steps {first:,} to {first + self.steps - 1:,}{why}"


def capture_of(captures: Sequence[Capture], rank: int | None) -> Capture:
    """The latest of that rank or, if it has none, of any."""
    return next((each for each in reversed(captures) if each.rank == rank), captures[-1])


_PARTS: dict[str, type] = {
    "location": Location,
    "classes": ClassTime,
    "operator": Operator,
    "operators": Operator,
    "products": Operator,
    "lines": Line,
    "gaps": Gap,
    "slow_work": SlowWork,
    "memory": LineMemory,
}


def _made(kind: Any, value: Any) -> Any:
    """Keys that a later version has added are passed over."""
    if isinstance(value, list | tuple):
        return tuple(_made(kind, each) for each in value)
    if not isinstance(value, Mapping):
        return value
    names = value.keys() & kind.__dataclass_fields__
    return kind(**{name: _made(_PARTS.get(name), value[name]) for name in names})

"""The events of a torch.profiler trace, with only what the analysis needs. Times are in µs."""

import enum
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from gpumond.model.captures import Shapes
from gpumond.model.errors import GpumondError
from gpumond.model.trace_marks import LINE_PREFIX, STEP_PREFIX
from gpumond.report.read.records import Progress
from gpumond.report.read.trace_file import TraceFile

OPTIMIZER_PREFIX = "Optimizer."


class Kind(enum.IntEnum):
    """Of events with the same start and end, the lower kind is taken to hold the higher."""

    LINE = enum.auto()
    ANNOTATION = enum.auto()
    FRAME = enum.auto()
    OPERATOR = enum.auto()
    RUNTIME = enum.auto()
    OVERHEAD = enum.auto()


# Before torch 1.12 the categories had other names.
_HOST_KINDS = {
    "cpu_op": Kind.OPERATOR,
    "operator": Kind.OPERATOR,
    "user_annotation": Kind.ANNOTATION,
    "python_function": Kind.FRAME,
    "cuda_runtime": Kind.RUNTIME,
    "cuda_driver": Kind.RUNTIME,
    "runtime": Kind.RUNTIME,
    "overhead": Kind.OVERHEAD,
}
_GPU_CATEGORIES = {"kernel", "gpu_memcpy", "gpu_memset", "memcpy", "memset"}
_ANNOTATIONS = (STEP_PREFIX, OPTIMIZER_PREFIX, "enumerate(DataLoader)")
_DTYPES = {
    "float": "float32",
    "double": "float64",
    "c10::Half": "float16",
    "c10::BFloat16": "bfloat16",
    "c10::Float8_e4m3fn": "float8_e4m3fn",
    "c10::Float8_e5m2": "float8_e5m2",
    "long int": "int64",
    "long": "int64",
    "int": "int32",
    "signed char": "int8",
    "unsigned char": "uint8",
}
_LARGEST_TIME = 1e19


class Inputs(NamedTuple):
    """An operator's arguments, by position. What is no tensor has an empty shape."""

    shapes: Shapes = ()
    strides: Shapes = ()
    values: tuple[str, ...] = ()  # of scalars, as text
    dtype: str | None = None  # of the first tensor


NO_INPUTS = Inputs()


class HostEvent(NamedTuple):
    start: float
    end: float
    kind: Kind
    thread: int
    name: str
    link: int | None = None  # an operator's external id, or a runtime call's correlation
    inputs: Inputs = NO_INPUTS
    sequence: int | None = None  # autograd's, which a backward node shares with its forward
    forward_thread: int = 0  # in autograd's own numbers. Only a backward node has one


class GpuEvent(NamedTuple):
    start: float
    end: float
    name: str
    device: int
    stream: int
    correlation: int | None
    external_id: int | None


class Card(NamedTuple):
    name: str | None = None
    generation: int | None = None  # the major number of its compute capability


@dataclass
class Trace:
    host: list[HostEvent] = field(default_factory=list)
    gpu: list[GpuEvent] = field(default_factory=list)  # by start
    rank: int | None = None
    card: Card = Card()  # noqa: RUF009 - a tuple
    damaged: int = 0


def read_trace(path: Path, progress: Progress | None = None) -> Trace:
    file, decoder = TraceFile(path, progress), _Decoder()
    trace = decoder.trace
    for event in file.events():
        try:
            decoder.add(event)
        except (AttributeError, LookupError, OverflowError, TypeError, ValueError):
            trace.damaged += 1
    if not trace.gpu and not any(event.kind is Kind.OPERATOR for event in trace.host):
        raise GpumondError(
            f"{path} holds no operators or kernels of torch.profiler. Check that the profiler's "
            "schedule reached its active steps."
        )
    trace.gpu.sort(key=lambda event: event.start)
    trace.damaged += file.damaged
    trace.rank = _whole(_entry(file.header.get("distributedInfo"), "rank"))
    if trace.gpu:
        trace.card = _card(file.header.get("deviceProperties"), trace.gpu[0].device)
    return trace


class _Decoder:
    """Equal names and inputs are kept once."""

    def __init__(self) -> None:
        self.trace = Trace()
        self._threads: dict[object, int] = {}
        self._inputs: dict[str, Inputs] = {}

    def add(self, event: Mapping[str, Any]) -> None:
        if event.get("ph") != "X":
            return
        category = str(event.get("cat")).lower()
        if category not in _HOST_KINDS and category not in _GPU_CATEGORIES:
            return
        name, args = sys.intern(event["name"]), event.get("args") or {}
        start = float(event["ts"])
        end = start + float(event["dur"])
        if not -_LARGEST_TIME < start <= end < _LARGEST_TIME:
            raise ValueError(name)
        if category in _GPU_CATEGORIES:
            device = _whole(args.get("device", event.get("pid"))) or 0
            stream = _whole(args.get("stream", event.get("tid"))) or 0
            links = _whole(args.get("correlation")), _external_id(args)
            self.trace.gpu.append(GpuEvent(start, end, name, device, stream, *links))
            return
        thread = self._threads.setdefault((event.get("pid"), event.get("tid")), len(self._threads))
        kind = _kind_of(category, name)
        details: tuple[Any, ...] = ()
        if kind is Kind.RUNTIME:
            details = (_whole(args.get("correlation")),)
        elif kind is Kind.OPERATOR:
            autograd = _whole(args.get("Sequence number")), _whole(args.get("Fwd thread id")) or 0
            details = _external_id(args), self._inputs_of(args), *autograd
        self.trace.host.append(HostEvent(start, end, kind, thread, name, *details))

    def _inputs_of(self, args: Mapping[str, Any]) -> Inputs:
        dims = args.get("Input Dims") or args.get("Input dims")
        if not dims:
            return NO_INPUTS
        strides, types = args.get("Input Strides", ()), args.get("Input type", ())
        values = args.get("Concrete Inputs", ())
        key = repr((dims, strides, types, values))
        if key not in self._inputs:
            shapes = _shapes(dims)
            dtypes = (str(kind) for kind, shape in zip(types, shapes, strict=False) if shape)
            dtype = next((_DTYPES.get(kind, kind) for kind in dtypes), None)
            self._inputs[key] = Inputs(shapes, _shapes(strides), tuple(map(str, values)), dtype)
        return self._inputs[key]


def _kind_of(category: str, name: str) -> Kind:
    kind = _HOST_KINDS[category]
    if kind not in (Kind.OPERATOR, Kind.ANNOTATION):
        return kind
    if name.startswith(LINE_PREFIX) and "): " in name:
        return Kind.LINE
    if name.startswith("gloo:"):  # its work is done on the CPU, within this event
        return Kind.OPERATOR
    return Kind.ANNOTATION if name.startswith(_ANNOTATIONS) else kind


def _shapes(lists: Any) -> Shapes:
    """A list of tensors counts as no tensor."""
    return tuple(tuple(sizes) if all(map(_is_size, sizes)) else () for sizes in lists)


def _is_size(value: object) -> bool:
    return isinstance(value, int) and 0 <= value < 1 << 48


def _external_id(args: Mapping[str, Any]) -> int | None:
    return _whole(args.get("External id", args.get("external id")))


def _card(devices: object, index: int) -> Card:
    for device in devices if isinstance(devices, list) else ():
        name = _entry(device, "name")
        if _entry(device, "id") == index and isinstance(name, str):
            return Card(name, _whole(_entry(device, "computeMajor")))
    return Card()


def _entry(table: object, key: str) -> object:
    return table.get(key) if isinstance(table, dict) else None


def _whole(value: object) -> int | None:
    return value if isinstance(value, int) else None

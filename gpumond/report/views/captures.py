"""What a report shows of its captures, and a comparison of their operators."""

from collections.abc import Iterator, Sequence
from pathlib import PurePath

from gpumond.model.captures import Capture, Operator, capture_of
from gpumond.model.printing import units
from gpumond.model.printing.text import counted
from gpumond.model.printing.units import MISSING, millis, number, percent
from gpumond.report.findings.capture.operator_changes import OperatorChange
from gpumond.report.findings.finding import Finding
from gpumond.report.findings.report import Report
from gpumond.report.views.document import Block, Table

_OPERATORS_SHOWN, _OTHERS_SHOWN = 12, 5
_WIDEST_NAME = 56
_CLASS_TITLES = {"matmul": "matrix products", "copy": "copies"}


def traces_subject(captures: Sequence[Capture]) -> str:
    names = units.listed([PurePath(capture.trace).name for capture in captures], 3)
    return f"{'Traces' if captures[1:] else 'Trace'} {names}."


def capture_sections(report: Report) -> dict[str, list[Block]]:
    """One capture is shown in detail: of the first finding's rank, or else of the lead."""
    captures, job = report.captures, report.job
    if not captures:
        return {}
    ranks = (finding.rank for finding in report.findings if finding.kind == "slow_kernels")
    rank = next(ranks, job.lead_rank if job else captures[0].rank)
    step_ms = job.steps.mean_ms if job and job.steps else None
    capture = capture_of(captures, rank)
    device = capture.device.upper()
    whose = f" of rank {capture.rank}" if captures[1:] and capture.rank is not None else ""
    return {
        "Hints": [[_hint(hint) for hint in report.hints]],
        "Captures": [_overview(captures)] if captures[1:] else [],
        f"Inside the {device}'s time{whose}": [*_about(capture, step_ms), _classes(capture)],
        "Operators, by self time": _unless_empty(_operators(capture)),
        "Lines, with their backward": _unless_empty(_lines(capture)),
        "The largest products": _unless_empty(_products(capture)),
        "GPU memory, by the line that allocated it": _unless_empty(_memory(capture)),
        "Idle gaps, by what the host was doing": _unless_empty(_gaps(capture)),
    }


def _unless_empty(table: Table) -> list[Block]:
    return [table] if table.rows else []


def _hint(hint: Finding) -> str:
    return f"{hint.title}. {hint.advice} It may save {hint.cost.text}."


def _overview(captures: Sequence[Capture]) -> Table:
    rows = []
    for capture in captures[-_OPERATORS_SHOWN:]:
        totals = capture.duration_ms, capture.idle_ms, capture.exposed_communication_ms
        times = [MISSING if ms is None else number(capture.per_step(ms)) for ms in totals]
        rank = MISSING if capture.rank is None else str(capture.rank)
        rows.append([PurePath(capture.trace).name, rank, units.whole(capture.steps), *times])
    heading = ["trace", "rank", "steps", "step, ms", "idle, ms", "exposed communication, ms"]
    return Table(heading, rows)


def _about(capture: Capture, step_ms: float | None) -> Iterator[str]:
    length = millis(capture.duration_ms)
    if capture.steps:
        length = f"{counted(capture.steps, 'step')} of {millis(capture.step_ms)}"
    if capture.first_step is not None:
        length = f"From step {capture.first_step:,}, {length}"
    card = f", on {capture.card}" if capture.card else ""
    yield f"{length} under the profiler{card}. Perfetto opens the whole trace: {capture.trace}"
    if capture.span_ms is not None:
        yield (
            f"From the first GPU activity to the last it spans {capture.span_ms:,.1f} ms, and the "
            f"GPU is idle for {capture.idle_ms:,.1f} ms of that."
        )
    if capture.communication_ms:
        yield (
            f"Communication runs for {capture.communication_ms:,.1f} ms, and for "
            f"{capture.exposed_communication_ms:,.1f} ms nothing else runs beside it."
        )
    if tflops := capture.tflops:
        which = "the whole trace"
        if step_ms and capture.steps:
            tflops, which = tflops * capture.step_ms / step_ms, "a step without the profiler"
        peak = ""
        if capture.peak_tflops:
            share = percent(tflops / capture.peak_tflops)
            peak = f": {share} of the card's {_rate(capture.peak_tflops)} in half precision"
        yield f"Over {which}, the products reach {_rate(tflops)}{peak}."


def _rate(tflops: float) -> str:
    return f"{number(tflops)} TFLOP/s" if tflops >= 1 else f"{number(1e3 * tflops)} GFLOP/s"


def _time_heading(capture: Capture) -> str:
    return "ms a step" if capture.steps else "ms"


def _time_and_share(capture: Capture, ms: float) -> list[str]:
    return [number(capture.per_step(ms)), percent(ms / (capture.work_ms or 1))]


def _classes(capture: Capture) -> Table:
    rows = [
        [_CLASS_TITLES.get(each.name, each.name), *_time_and_share(capture, each.ms)]
        for each in capture.classes
    ]
    return Table(["", _time_heading(capture), "of the work"], rows)


def _names(operator: Operator) -> list[str]:
    name = _shortened(operator.name) + (", backward" if operator.backward else "")
    return [name, str(operator.location or MISSING), operator.module or MISSING, operator.inputs]


def _shortened(name: str) -> str:
    return name if len(name) <= _WIDEST_NAME else name[: _WIDEST_NAME - 3] + "..."


def _operators(capture: Capture) -> Table:
    rows = [
        [*_names(operator), *_time_and_share(capture, operator.self_ms)]
        for operator in capture.operators[:_OPERATORS_SHOWN]
    ]
    heading = ["", "line", "module", "inputs", _time_heading(capture), "of the work"]
    return Table(heading, rows, text_columns=4)


def _lines(capture: Capture) -> Table:
    rows = [
        [str(line.location), line.location.function, *_time_and_share(capture, line.ms)]
        for line in capture.lines[:_OTHERS_SHOWN]
    ]
    return Table(["", "function", _time_heading(capture), "of the work"], rows, text_columns=2)


def _products(capture: Capture) -> Table:
    rows = []
    for product in capture.products[:_OTHERS_SHOWN]:
        tflops, peak = product.tflops or 0.0, product.peak_tflops
        rates = _rate(tflops), percent(tflops / peak) if peak else MISSING
        rows.append([*_names(product), number(capture.per_step(product.self_ms)), *rates])
    heading = ["", "line", "module", "inputs", _time_heading(capture), "rate", "of its peak"]
    return Table(heading, rows, text_columns=4)


def _memory(capture: Capture) -> Table:
    lines = sorted(capture.memory, key=lambda e: (e.grown_mib_per_step, e.mib), reverse=True)
    rows = [
        [
            str(line.location or "(older, or autograd's)"),
            f"GPU {line.gpu}",
            number(line.mib),
            number(line.grown_mib_per_step),
        ]
        for line in lines[:_OPERATORS_SHOWN]
    ]
    return Table(["", "on", "held, MiB", "growth, MiB a step"], rows, text_columns=2)


def _gaps(capture: Capture) -> Table:
    rows = []
    for gap in capture.gaps[:_OTHERS_SHOWN]:
        names = _shortened(gap.call), str(gap.location or MISSING), gap.after_sync or MISSING
        rows.append([*names, number(capture.per_step(gap.ms)), number(gap.longest_ms)])
    heading = ["", "line", "after a sync by", _time_heading(capture), "longest, ms"]
    return Table(heading, rows, text_columns=3)


def change_sections(changes: Sequence[OperatorChange] | None) -> dict[str, list[Block]]:
    if changes is None:
        return {}
    rows = []
    for each in changes:
        names = _shortened(each.name), str(each.location or MISSING), each.module or MISSING
        difference = ("+" if each.b_ms > each.a_ms else "") + number(each.b_ms - each.a_ms)
        rows.append([*names, number(each.a_ms), number(each.b_ms), difference])
    table = Table(["", "line", "module", "A", "B", "change"], rows, text_columns=3)
    return {"Operators that changed, in ms a step": [table if rows else "None."]}

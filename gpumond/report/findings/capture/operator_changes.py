"""Which operators take more or less time in one capture than in another."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

from gpumond.model.captures import Capture, Operator
from gpumond.model.locations import Location

_LEAST_SHARE = 0.005
_MOST_CHANGES = 15


@dataclass(frozen=True)
class OperatorChange:
    """Forward and backward together, in ms a step."""

    name: str
    location: Location | None  # of its dearest calls, in B if B has any
    module: str | None
    a_ms: float
    b_ms: float


def operator_changes(a: Capture, b: Capture) -> list[OperatorChange] | None:
    """The largest first. None if one has the CPU's times and the other a GPU's."""
    if a.device != b.device:
        return None
    has_lines = "none" not in (a.lines_known, b.lines_known)
    has_modules = all(any(op.location and op.module for op in each.operators) for each in (a, b))
    before, after = (_by_identity(each, has_lines, has_modules) for each in (a, b))
    least_ms = _LEAST_SHARE * max(a.per_step(a.work_ms), b.per_step(b.work_ms))
    changes = []
    for key, (dearest, *_) in (before | after).items():
        a_ms = a.per_step(sum(each.self_ms for each in before.get(key, [])))
        b_ms = b.per_step(sum(each.self_ms for each in after.get(key, [])))
        if abs(b_ms - a_ms) > least_ms:
            changes.append(
                OperatorChange(dearest.name, dearest.location, dearest.module, a_ms, b_ms)
            )
    changes.sort(key=lambda change: abs(change.b_ms - change.a_ms), reverse=True)
    return changes[:_MOST_CHANGES]


def _by_identity(
    capture: Capture, has_lines: bool, has_modules: bool
) -> dict[Hashable, list[Operator]]:
    """By function and module: an edit moves lines, changes shapes, and may be in a copied file."""
    groups: dict[Hashable, list[Operator]] = defaultdict(list)
    for operator in capture.operators:
        function = operator.location.function if has_lines and operator.location else None
        groups[operator.name, function, operator.module if has_modules else None].append(operator)
    return groups

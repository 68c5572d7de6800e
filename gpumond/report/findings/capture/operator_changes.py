"""Which operators take more or less time in one capture than in another."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import PurePath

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


def operator_changes(a: Capture, b: Capture) -> list[OperatorChange]:
    """The largest first. The CPU's times are not set against a GPU's."""
    if a.device != b.device:
        return []
    has_places = "none" not in (a.lines_known, b.lines_known)
    before, after = _by_identity(a, has_places), _by_identity(b, has_places)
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


def _by_identity(capture: Capture, has_places: bool) -> dict[Hashable, list[Operator]]:
    """An edit moves lines and changes shapes, so an operator is known by function and module."""
    groups: dict[Hashable, list[Operator]] = defaultdict(list)
    for operator in capture.operators:
        place: Hashable = None
        if has_places:
            at = operator.location
            place = operator.module, at and (PurePath(at.file).name, at.function)
        groups[operator.name, place].append(operator)
    return groups

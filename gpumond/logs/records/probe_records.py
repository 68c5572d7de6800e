"""What the probes found, as a field of a point, and back. docs/log-format.md defines it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from gpumond.logs.records.typed import typed
from gpumond.model.locations import Location
from gpumond.model.probes import (
    Compile,
    Probed,
    Resources,
    Setup,
    Stack,
    StackTime,
)

_HUGE = 2.0**64


def encode(probed: Probed) -> dict[str, Any]:
    files: dict[str, int] = {}

    def place(location: Location) -> list[Any]:
        return [files.setdefault(location.file, len(files)), location.line, location.function]

    fields = {
        "stacks": [
            [time.samples, round(time.ms, 1), round(time.step_ms, 1), list(map(place, stack.own)),
             *stack[:4], *stack[5:]]
            for stack, time in probed.stacks.items()
        ],
        "compiles": [
            [each.function and place(each.function), *dataclasses.astuple(each)[1:]]
            for each in probed.compiles
        ],
        "files": [[file, probed.digests.get(file)] for file in files],
        "setup": probed.setup and dataclasses.asdict(probed.setup),
        "resources": probed.resources and [
            figure and round(figure, 3) for figure in dataclasses.astuple(probed.resources)
        ],
    }  # fmt: skip
    return {name: value for name, value in fields.items() if value}


def decode(fields: Mapping[str, Any]) -> Probed:
    files = typed(tuple[tuple[str, str | None], ...], fields.get("files", []))

    def place(row: Any) -> Location:
        return Location(files[row[0]][0], int(row[1]), str(row[2]))

    def stack(row: Any) -> Stack:
        scope, region, activity, _, *beneath = map(str, row[4:11])
        is_empty = None if row[7] is None else bool(row[7])
        return Stack._make([scope, region, activity, is_empty, tuple(map(place, row[3])), *beneath])

    def compiled(row: Any) -> Compile:
        function = place(row[0]) if row[0] else None
        return Compile(function, *typed(tuple[int | None, float, bool, str | None], row[1:]))

    resources = fields.get("resources")
    return Probed(
        stacks={stack(row): _stack_time(*row[:3]) for row in fields.get("stacks", ())},
        digests={file: digest for file, digest in files if digest},
        setup=typed(Setup | None, fields.get("setup")),
        compiles=list(map(compiled, fields.get("compiles", ()))),
        resources=_resources(resources) if resources else None,
    )


def _stack_time(samples: int, ms: float, step_ms: float) -> StackTime:
    if not (0 <= samples < _HUGE and 0 <= ms < _HUGE and -_HUGE < step_ms < _HUGE):
        raise ValueError("a stack's time is impossible")
    return StackTime(int(samples), ms, step_ms)


def _resources(row: Any) -> Resources:
    names = (field.name for field in dataclasses.fields(Resources))
    resources: Resources = typed(Resources, dict(zip(names, row, strict=False)))
    if resources.cpus < 1:
        raise ValueError("a process has no CPU")
    return resources

"""What the probes found, as a field of a point, and back. docs/log-format.md defines it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from gpumond.model.locations import Location
from gpumond.model.parsing import from_fields
from gpumond.model.probes import (
    Compile,
    Loader,
    Optimizer,
    Probed,
    Resources,
    Setup,
    Stack,
    StackTime,
)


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
        "resources": probed.resources and dataclasses.astuple(probed.resources),
    }  # fmt: skip
    return {name: value for name, value in fields.items() if value}


def decode(fields: Mapping[str, Any]) -> Probed:
    files = fields.get("files", ())

    def place(row: Any) -> Location:
        return Location(str(files[row[0]][0]), int(row[1]), str(row[2]))

    def stack(row: Any) -> Stack:
        scope, region, activity, is_empty, library, innermost, call = row[4:11]
        own = tuple(map(place, row[3]))
        return Stack(scope, region, activity, is_empty, own, library, innermost, call)

    setup, resources = fields.get("setup"), fields.get("resources")
    return Probed(
        stacks={stack(row): StackTime(*row[:3]) for row in fields.get("stacks", ())},
        digests={file: digest for file, digest, *_ in files if digest},
        setup=setup and _setup(setup),
        compiles=[
            Compile(row[0] and place(row[0]), *row[1:5]) for row in fields.get("compiles", ())
        ],
        resources=resources and Resources(*resources[:9]),
    )


def _setup(fields: Mapping[str, Any]) -> Setup:
    loader = fields["loader"] and from_fields(Loader, fields["loader"])
    optimizer = fields["optimizer"] and from_fields(Optimizer, fields["optimizer"])
    return from_fields(Setup, fields, loader=loader, optimizer=optimizer)

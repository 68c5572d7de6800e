"""Finding and running nvidia-smi, and learning which fields it supports."""

import contextlib
import itertools
import os
import re
import selectors
import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass

from gpumond.model.errors import DriverError
from gpumond.model.printing.text import printable
from gpumond.model.samples import Gpu
from gpumond.sources.children import Child, Children, describe_exit, kill
from gpumond.sources.smi import mig, rows
from gpumond.sources.source import Inventory

CALL_TIMEOUT_S = 30.0  # a healthy call can take 15 s

_WSL_DIRECTORY = "/usr/lib/wsl/lib"  # not on root's PATH
_MAX_OUTPUT_BYTES = 1 << 20
_MAX_GPUS = 128
_UNKNOWN_FIELD = re.compile(rb'Field "([^"]+)" is not a valid field')
_FATAL_EXIT_CODES = {
    9: "the NVIDIA driver is not loaded",
    12: "the NVML library is missing",
    18: "the driver and its library differ in version; reboot, or reload the driver",
}


@dataclass(frozen=True)
class SmiOutput:
    code: int | None
    lines: list[bytes]
    summary: str

    @property
    def worked(self) -> bool:
        return self.code in (0, 14)  # 14 is only a warning about the infoROM


class _HangError(DriverError):
    """A call took too long."""


class Smi:
    def __init__(self, children: Children) -> None:
        search_path = os.pathsep.join([*os.get_exec_path(), _WSL_DIRECTORY])
        program = shutil.which("nvidia-smi", path=search_path)
        if program is None:
            raise DriverError("not found on PATH")
        self.fields = [*rows.VALUE_FIELDS]
        self.unknown_fields: list[str] = []
        self._identity_fields = [*rows.IDENTITY_FIELDS]
        self._program = os.path.abspath(program)
        self._children = children

    @property
    def loop_fields(self) -> list[str]:
        """The figures, and the MIG mode so that a change of it shows."""
        if rows.MIG_MODE in self._identity_fields:
            return [*self.fields, rows.MIG_MODE]
        return self.fields

    def start(self, *arguments: str) -> Child:
        if arguments[0].startswith("--query"):
            arguments += ("--format=csv,noheader,nounits",)
        return self._children.spawn([self._program, *arguments])

    def call(self, *arguments: str) -> SmiOutput:
        child = self.start(*arguments)
        try:
            lines = _read_all(child).splitlines(keepends=True)
            said = next((line.strip() for line in lines if line.strip()), b"")
            summary = describe_exit(child) + (f": {excerpt(said)}" if said else "")
            return SmiOutput(child.poll(), lines, summary)
        finally:
            kill(child)

    def take_inventory(self) -> Inventory:
        try:
            answer, found = self._query()
            problem, failed = f"it {answer.summary}", not answer.worked
        except _HangError as error:
            found, problem, failed = [], str(error), True
        if failed and not found:  # one GPU can fail or hang a call that the others would answer
            found = self._query_one_by_one()
        gpus = {gpu.index: gpu for gpu in filter(None, map(rows.gpu_of, found))}
        answering = frozenset(row["uuid"] for row in found if any(rows.values_of(row)))
        if not answering:
            raise DriverError(f"no GPU answers ({problem})")
        count = min(max(map(rows.gpu_count, found)), _MAX_GPUS)
        cards = tuple(gpus.get(index, Gpu(index)) for index in range(count))
        instances = self._find_instances([card for card in cards if card.uuid in answering])
        answering |= {gpu.uuid for gpu in itertools.chain(*instances.values()) if gpu.uuid}
        return Inventory(cards, answering, instances)

    def read_instances(self, cards: Sequence[Gpu]) -> dict[str, list[mig.InstanceState]]:
        """By the card's UUID. The names come last, so no instance gets its successor's figures."""
        details = self.call("-q", "-i", ",".join(card.uuid for card in cards if card.uuid))
        listing = self.call("-L")
        for answer in (details, listing):
            if answer.code is None or answer.code < 0:  # cut short, so some would seem to be gone
                raise DriverError(f"nvidia-smi {answer.summary}")
        found = mig.parse_details(details.lines, mig.parse_listing(listing.lines), cards)
        if not found:
            raise DriverError(f"nvidia-smi {details.summary}")
        return found

    def _find_instances(self, cards: Sequence[Gpu]) -> dict[str, tuple[Gpu, ...]]:
        instances: dict[str, tuple[Gpu, ...]] = {c.uuid: () for c in cards if c.uuid and not c.mig}
        if divided := [card for card in cards if card.mig]:
            with contextlib.suppress(DriverError):  # the source says so, and tries again
                for uuid, states in self.read_instances(divided).items():
                    instances[uuid] = tuple(state.gpu for state in states)
        return instances

    def _query_one_by_one(self) -> list[rows.Row]:
        """Goes on until several in a row have failed: a lost GPU and none at all look alike."""
        found: list[rows.Row] = []
        index = misses = 0
        while misses < 4 and index < _MAX_GPUS:
            try:
                _, some = self._query("-i", str(index))
                found, misses = found + some, 0 if some else misses + 1
            except _HangError:
                misses += 2  # each may leave a process stuck for good
            index += 1
        return found

    def _query(self, *arguments: str) -> tuple[SmiOutput, list[rows.Row]]:
        """Valid rows count whatever the exit status."""
        while True:
            fields = [*self.fields, *self._identity_fields]
            answer = self.call(gpu_query(fields), *arguments)
            if not self._drop_unknown_field(answer):
                break
        parsed = filter(None, (rows.parse_row(line, fields) for line in answer.lines))
        found = [row for row in parsed if rows.gpu_of(row)]
        if not found and answer.code in _FATAL_EXIT_CODES:
            raise DriverError(_FATAL_EXIT_CODES[answer.code])
        return answer, found

    def _drop_unknown_field(self, answer: SmiOutput) -> bool:
        """A field that an old driver lacks fails the whole query. The error names the field."""
        match = _UNKNOWN_FIELD.search(b"".join(answer.lines))
        name = match[1].decode(errors="replace") if match else None
        for fields in (self.fields, self._identity_fields):
            if name in fields and len(fields) > 1:
                fields.remove(name)
                self.unknown_fields.append(name)
                return True
        return False


def gpu_query(fields: Sequence[str]) -> str:
    return "--query-gpu=" + ",".join(("uuid", *fields))


def excerpt(line: bytes) -> str:
    return printable(line.decode(errors="replace").strip()[:200])


def _read_all(child: Child) -> bytes:
    assert child.stdout
    deadline = time.monotonic() + CALL_TIMEOUT_S
    output = bytearray()
    with child.stdout as pipe, selectors.DefaultSelector() as selector:
        selector.register(pipe, selectors.EVENT_READ)
        while selector.select(deadline - time.monotonic()):
            chunk = os.read(pipe.fileno(), 1 << 16)
            if not chunk:
                return bytes(output)
            output += chunk
            if len(output) > _MAX_OUTPUT_BYTES:
                raise DriverError("it prints without end")
    raise _HangError(f"no answer in {CALL_TIMEOUT_S:g} s")

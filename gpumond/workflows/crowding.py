"""Whether a log directory holds more event files than TensorBoard can show, and what to do."""

import math
import os
import shlex
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from gpumond.logs import layout

# TensorBoard holds each file open, and a process has 1,024 descriptors unless it is given more.
_CROWDED_FROM_FILES = 900
_ROOMY_FILES = 500
_MANY_FILES = 250  # a kind with fewer is not what crowds the directory, and is left alone
_DAY_S = 86_400


class Crowding(NamedTuple):
    finding: str
    fix: str


@dataclass
class _EventFiles:
    """By what can remove them: `prune`, the daemon's retention, or neither."""

    of_jobs: list[int] = field(default_factory=list)  # when each began
    of_daemon: int = 0
    others: int = 0

    @property
    def total(self) -> int:
        return len(self.of_jobs) + self.of_daemon + self.others


def find_crowding(logdir: Path) -> Crowding | None:
    """None while there is room. It goes by names alone, and opens no file."""
    files = _event_files(logdir)
    if files.total < _CROWDED_FROM_FILES:
        return None
    finding = (
        f"{logdir} holds {files.total:,} event files, {len(files.of_jobs):,} of them in its jobs/. "
        "Past about 1,000, TensorBoard runs out of descriptors and may leave runs out"
    )
    fixes = [*_removals(logdir, files), f"To show all, run `ulimit -n {2 * files.total}` first."]
    return Crowding(finding, " ".join(fixes))


def _removals(logdir: Path, files: _EventFiles) -> Iterator[str]:
    room = max(_ROOMY_FILES - files.of_daemon - files.others, _MANY_FILES)
    if days := _days_that_fit(files.of_jobs, room):
        prune = f"gpumond prune --logdir {shlex.quote(str(logdir))} --older-than {days}d --dry-run"
        yield f"Remove old jobs: see `{prune}`."
    if files.of_daemon >= _MANY_FILES:
        yield "Give the daemon --keep or --max-size."
    if files.others >= _MANY_FILES:
        yield (
            f"{files.others:,} are of other programs, or of log directories below this one: "
            "point TensorBoard at fewer."
        )


def _days_that_fit(stamps: Sequence[int], room: int) -> int | None:
    """None if they fit already, or if none is a day old."""
    if len(stamps) <= room or min(stamps) > time.time() - _DAY_S:
        return None
    newest_to_go = sorted(stamps, reverse=True)[room]
    return max(math.floor((time.time() - newest_to_go) / _DAY_S), 1)


def _event_files(logdir: Path) -> _EventFiles:
    files = _EventFiles()
    for root, _, names in os.walk(logdir):
        run = Path(root)
        is_of_job = run.is_relative_to(logdir / layout.JOBS)
        is_of_daemon = run.parent == logdir and layout.is_daemon_run(run)
        for name in names:
            if is_of_job and layout.is_event_file(name):
                files.of_jobs.append(layout.stamp_of(Path(name)))
            elif is_of_daemon and layout.is_event_file(name):
                files.of_daemon += 1
            elif "tfevents" in name:
                files.others += 1
    return files

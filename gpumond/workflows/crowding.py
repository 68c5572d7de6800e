"""Whether a log directory holds more event files than TensorBoard can show, and what to do."""

import math
import os
import shlex
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from gpumond.logs import layout

# TensorBoard holds each file open, and a process has 1,024 descriptors unless it is given more.
_CROWDED_FROM_FILES = 900
_ROOMY_FILES = 500
_DAY_S = 86_400


class Crowding(NamedTuple):
    finding: str
    fix: str


def find_crowding(logdir: Path) -> Crowding | None:
    """None while there is room. It goes by names alone, and opens no file."""
    of_jobs, others = _stamps(logdir)
    total = len(of_jobs) + others
    if total < _CROWDED_FROM_FILES:
        return None
    finding = (
        f"{logdir} holds {total:,} event files, {len(of_jobs):,} of them of jobs. "
        "Past about 1,000, TensorBoard runs out of descriptors and may leave runs out"
    )
    fixes = []
    if of_jobs:
        days = _days_that_fit(of_jobs, max(_ROOMY_FILES - others, 0))
        prune = f"gpumond prune --logdir {shlex.quote(str(logdir))} --older-than {days}d --dry-run"
        fixes.append(f"Remove old jobs: see `{prune}`.")
    if others >= _ROOMY_FILES:
        fixes.append("Give the daemon --keep or --max-size.")
    fixes.append(f"Or start TensorBoard after `ulimit -n {2 * total}`.")
    return Crowding(finding, " ".join(fixes))


def _days_that_fit(stamps: Sequence[int], room: int) -> int:
    newest_to_go = sorted(stamps, reverse=True)[room]
    return max(math.floor((time.time() - newest_to_go) / _DAY_S), 1)


def _stamps(logdir: Path) -> tuple[list[int], int]:
    """When each file of a job began, and how many other event files there are."""
    of_jobs, others = [], 0
    for root, _, names in os.walk(logdir):
        is_of_job = Path(root).is_relative_to(logdir / layout.JOBS)
        for name in names:
            if is_of_job and layout.is_event_file(name):
                of_jobs.append(layout.stamp_of(Path(name)))
            elif "tfevents" in name:
                others += 1
    return of_jobs, others

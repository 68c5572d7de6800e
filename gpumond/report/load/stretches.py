"""Which of a long run's points are read as one. No figure needs to know them apart."""

import itertools
from collections.abc import Iterable, Iterator
from operator import itemgetter

from gpumond.logs.entries import Entry
from gpumond.logs.point_sums import glance_at
from gpumond.report.load.reading import Item
from gpumond.report.load.shelf import LogFile
from gpumond.report.load.steps import WINDOWS_TO_JUDGE_BY
from gpumond.report.load.windows import LONG_PAUSE_MS

FEWEST_STRETCHES = 256

_MOST_POINTS = 256
_GAP_S = 0.01


def stretches(
    items: Iterable[Item[Entry]], length_s: float
) -> Iterator[tuple[LogFile, Iterator[Entry]]]:
    """Cuts a run of `length_s` evenly, and wherever a phase, a long pause or a gap comes."""
    numbered = _numbered(items, length_s / FEWEST_STRETCHES)
    for (_, file), group in itertools.groupby(numbered, key=itemgetter(0)):
        yield file, map(itemgetter(1), group)


def _numbered(
    items: Iterable[Item[Entry]], longest_s: float
) -> Iterator[tuple[tuple[int, LogFile], Entry]]:
    first = with_steps = 0
    ends_at = stepped_until = 0.0
    likeness: object = None
    for number, (wall_time, file, entry) in enumerate(items):
        glance, before = glance_at(entry), likeness
        likeness = glance and (glance.phases, glance.longest_gc_ms >= LONG_PAUSE_MS)
        follows = number - first < _MOST_POINTS and wall_time < ends_at
        if glance and glance.stepping:
            follows = follows and abs(glance.stepping[0] - stepped_until) < _GAP_S
            stepped_until, with_steps = glance.stepping[1], with_steps + 1
            if with_steps <= WINDOWS_TO_JUDGE_BY:  # the warm-up has to be told from the rest
                likeness = None
        if not (follows and likeness and likeness == before):
            first, ends_at = number, wall_time + longest_s
        yield (first, file), entry

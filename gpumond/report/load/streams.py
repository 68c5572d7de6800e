"""One card's samples as one stream, however many daemons watched it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from gpumond.logs.entries import Header
from gpumond.model.samples import Incident, Sample
from gpumond.report.load.reading import Reader
from gpumond.report.load.shelf import LogFile
from gpumond.report.period import Period

_SAME_INCIDENT_S = 30.0


class Card(NamedTuple):
    """A GPU, or with no index a host, and the files that hold it."""

    header: Header  # the latest that names it best
    files: list[LogFile]


class Beat(NamedTuple):
    """A sample, and what it adds to those before it."""

    sample: Sample
    span_s: float
    incidents: Sequence[Incident]


def cards_in(files: Iterable[LogFile]) -> list[Card]:
    """A card that has not answered since a restart counts as the last one in its directory."""
    grouped: dict[object, list[LogFile]] = defaultdict(list)
    last_uuid: dict[object, str] = {}
    for file in sorted(files, key=lambda file: file.period.since):
        header, directory = file.header, file.path.parent
        if header.gpu_uuid:
            last_uuid[directory] = header.gpu_uuid
        grouped[header.host, last_uuid.get(directory, header.gpu_index)].append(file)
    cards = [Card(_best_header(files), files) for files in grouped.values()]
    return sorted(cards, key=lambda card: _place(card.header))


def _place(header: Header) -> tuple[str, int, str]:
    return header.host, header.gpu_index or 0, header.gpu_uuid or ""


def _best_header(files: Sequence[LogFile]) -> Header:
    return next((f.header for f in reversed(files) if f.header.gpu_uuid), files[-1].header)


def beats(reader: Reader, card: Card, period: Period, *, late_s: float = 0.0) -> Iterator[Beat]:
    """Time that two daemons cover counts once, as does an incident that both report.

    Incidents count for `late_s` after the period: a crash ends a job before it is logged.
    """
    longest_s = max(file.header.interval_s or 0 for file in card.files)
    reach = Period(period.since, period.until + max(late_s, longest_s))
    covered_until, covered_by = period.since, None
    reported: dict[object, tuple[float, str]] = {}
    for wall_time, file, sample in reader.samples(card.files, reach):
        # One daemon's samples never overlap, though they seem to when its clock is set back.
        floor = period.since if file.run == covered_by else max(covered_until, period.since)
        span_s = min(wall_time, period.until) - max(wall_time - sample.span_s, floor)
        if span_s > 0:
            covered_until, covered_by = wall_time, file.run
        incidents = []
        for incident in sample.incidents:
            key = incident.kind, incident.code
            then, by = reported.get(key, (0.0, file.run))
            is_new = by == file.run or incident.wall_time - then > _SAME_INCIDENT_S
            if is_new and period.since <= incident.wall_time <= period.until + late_s:
                reported[key] = incident.wall_time, file.run
                incidents.append(incident)
        if span_s > 0 or incidents:
            yield Beat(sample, max(span_s, 0.0), incidents)

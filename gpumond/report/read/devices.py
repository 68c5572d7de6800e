"""One device's samples as one stream, however many daemons watched it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from gpumond.logs.entries import Header
from gpumond.model.samples import Incident, Sample
from gpumond.report.period import Period
from gpumond.report.read.index import LogFile
from gpumond.report.read.records import LogReader

_SAME_INCIDENT_S = 30.0


class DeviceLog(NamedTuple):
    """The daemons' files of one card, one MIG instance or one host."""

    header: Header  # the latest that has a UUID, else the latest
    files: list[LogFile]


class CountedSample(NamedTuple):
    """A sample, with the time and the incidents that no earlier sample has covered."""

    sample: Sample
    span_s: float
    incidents: Sequence[Incident]


def devices_in(files: Iterable[LogFile]) -> list[DeviceLog]:
    """A card that has not answered since a restart counts as the last one in its directory."""
    grouped: dict[object, list[LogFile]] = defaultdict(list)
    last_uuid: dict[object, str] = {}
    for file in sorted(files, key=lambda file: file.period.since):
        header, directory = file.header, file.path.parent
        if header.gpu_uuid:
            last_uuid[directory] = header.gpu_uuid
        profile = header.card_uuid and header.gpu_name  # in case a MIG UUID is given out again
        grouped[header.host, last_uuid.get(directory, header.gpu_index), profile].append(file)
    devices = []
    for group in grouped.values():
        header = next((f.header for f in reversed(group) if f.header.gpu_uuid), group[-1].header)
        devices.append(DeviceLog(header, group))
    return sorted(devices, key=_place)


def _place(device: DeviceLog) -> tuple[str, int, bool, int, str]:
    """Each card, and then its MIG instances."""
    header = device.header
    instance = bool(header.card_uuid), header.gpu_instance or 0
    return header.host, header.gpu_index or 0, *instance, header.gpu_uuid or ""


def samples_of(
    reader: LogReader, device: DeviceLog, period: Period, late_s: float = 0.0
) -> Iterator[CountedSample]:
    """Time that two daemons cover counts once, as does an incident that both report.

    Incidents count for `late_s` after the period: a crash ends a job before it is logged.
    """
    longest_s = max(file.header.interval_s or 0 for file in device.files)
    reach = Period(period.since, period.until + max(late_s, longest_s))
    covered_until, covered_by = period.since, None
    reported: dict[object, tuple[float, str]] = {}
    for file, _, sample, _ in reader.read(device.files, reach, of_job=False):
        if sample is None:
            continue
        wall_time = sample.wall_time
        # One daemon's samples never overlap, though they seem to when its clock is set back.
        floor = period.since if file.run == covered_by else max(covered_until, period.since)
        span_s = min(wall_time, period.until) - max(wall_time - sample.span_s, floor)
        if span_s > 0:
            covered_until, covered_by = wall_time, file.run
        incidents = []
        for incident in sample.incidents:
            key = incident.kind, incident.code, incident.gpu_instance
            then, by = reported.get(key, (0.0, file.run))
            is_new = by == file.run or incident.wall_time - then > _SAME_INCIDENT_S
            if is_new and period.since <= incident.wall_time <= period.until + late_s:
                reported[key] = incident.wall_time, file.run
                incidents.append(incident)
        if span_s > 0 or incidents:
            yield CountedSample(sample, max(span_s, 0.0), incidents)

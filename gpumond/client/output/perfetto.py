"""The history as Perfetto's trace events, with a track for each thread and each stream."""

import math
import os
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from gpumond.client.record.marks import FinishedRegion


class _Slice(NamedTuple):
    began_ns: int
    ended_ns: int
    region: FinishedRegion


def trace_events(regions: Sequence[FinishedRegion]) -> Iterator[dict[str, Any]]:
    tracks = _host_tracks(regions) | _gpu_tracks(regions)
    # Perfetto drops what lies before 0, and by its clock the GPU can seem ahead of the host.
    origin_ns = min((each.began_ns for track in tracks.values() for each in track), default=0)
    rows = ((name, row) for name, track in tracks.items() for row in _nested_rows(track))
    for number, (name, row) in enumerate(rows, 1):
        place = {"pid": os.getpid(), "tid": number}
        yield {"ph": "M", "name": "thread_name", "args": {"name": name}, **place}
        for began_ns, ended_ns, region in row:
            times = {"ts": (began_ns - origin_ns) / 1e3, "dur": (ended_ns - began_ns) / 1e3}
            details = {"step": region.start.step, "occurrence": region.start.occurrence}
            yield {
                "ph": "X",
                "name": region.start.node.site.path,
                "args": details,
                **times,
                **place,
            }


def _host_tracks(regions: Sequence[FinishedRegion]) -> dict[str, list[_Slice]]:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    tracks = defaultdict(list)
    for region in regions:
        name = f"Host: {names.get(region.start.thread, region.start.thread)}"
        tracks[name].append(
            _Slice(round(region.start.began * 1e9), round(region.ended * 1e9), region)
        )
    return tracks


def _gpu_tracks(regions: Sequence[FinishedRegion]) -> dict[str, list[_Slice]]:
    streams = defaultdict(list)
    for region in regions:
        if region.gpu.ms is not None and (stream := region.start.stream) is not None:
            name = f"GPU {stream.device.number}: stream {stream.torch_stream.cuda_stream:#x}"
            streams[name].append(region)
    return {name: list(_in_stream_order(own)) for name, own in streams.items()}


def _in_stream_order(regions: Sequence[FinishedRegion]) -> Iterator[_Slice]:
    """A stream reaches events in the order of their recording, though its clock may blur that."""
    entries = [(region.start.began, True, region) for region in regions]
    exits = [
        (max(region.ended, math.nextafter(region.start.began, math.inf)), False, region)
        for region in regions
    ]
    began_ns: dict[int, int] = {}  # by id
    reached_ns = 0
    for _, is_entry, region in sorted(entries + exits, key=lambda event: event[:2]):
        length_ns = round(((region.gpu.ms or 0.0) + region.gpu.away_ms) * 1e6)
        if not is_entry:
            reached_ns = max(began_ns[id(region)] + length_ns, reached_ns + 1)
            yield _Slice(began_ns[id(region)], reached_ns, region)
            continue
        seen_ns = round(region.start.began * 1e9)
        if region.gpu.lag_ms is not None:
            seen_ns = round(region.ended * 1e9 + region.gpu.lag_ms * 1e6) - length_ns
        reached_ns = began_ns[id(region)] = max(seen_ns, reached_ns + 1)


def _nested_rows(track: list[_Slice]) -> list[list[_Slice]]:
    """Perfetto drops a slice that overlaps another without nesting: those get further rows."""
    rows: list[tuple[list[_Slice], list[int]]] = []  # with the ends of their open slices
    for each in sorted(track, key=lambda each: (each.began_ns, -each.ended_ns)):
        for row in rows:
            while row[1] and row[1][-1] <= each.began_ns:
                row[1].pop()
            if not row[1] or each.ended_ns <= row[1][-1]:
                break
        else:
            rows.append(row := ([], []))
        row[0].append(each)
        row[1].append(each.ended_ns)
    return [row for row, _ in rows]

"""The history as Perfetto's trace events, with a track for each thread and each stream."""

import math
import os
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from gpumond.client.spans import Span


class _Slice(NamedTuple):
    began_ns: int
    ended_ns: int
    span: Span


def trace_events(spans: Sequence[Span]) -> Iterator[dict[str, Any]]:
    tracks = _host_tracks(spans) | _gpu_tracks(spans)
    # Perfetto drops what lies before 0, and by its clock the GPU can seem ahead of the host.
    origin_ns = min((each.began_ns for track in tracks.values() for each in track), default=0)
    rows = ((name, row) for name, track in tracks.items() for row in _nested_rows(track))
    for number, (name, row) in enumerate(rows, 1):
        place = {"pid": os.getpid(), "tid": number}
        yield {"ph": "M", "name": "thread_name", "args": {"name": name}, **place}
        for began_ns, ended_ns, span in row:
            times = {"ts": (began_ns - origin_ns) / 1e3, "dur": (ended_ns - began_ns) / 1e3}
            details = {"step": span.step, "occurrence": span.occurrence}
            yield {"ph": "X", "name": span.node.site.path, "args": details, **times, **place}


def _host_tracks(spans: Sequence[Span]) -> dict[str, list[_Slice]]:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    tracks = defaultdict(list)
    for span in spans:
        name = f"Host: {names.get(span.thread, span.thread)}"
        tracks[name].append(_Slice(round(span.began * 1e9), round(span.ended * 1e9), span))
    return tracks


def _gpu_tracks(spans: Sequence[Span]) -> dict[str, list[_Slice]]:
    streams = defaultdict(list)
    for span in spans:
        if span.gpu_ms is not None and (lane := span.lane) is not None:
            streams[f"GPU {lane.gpu.number}: stream {lane.stream.cuda_stream:#x}"].append(span)
    return {name: list(_in_stream_order(own)) for name, own in streams.items()}


def _in_stream_order(spans: Sequence[Span]) -> Iterator[_Slice]:
    """A stream reaches events in the order of their recording, though its clock may blur that."""
    entries = [(span.began, True, span) for span in spans]
    exits = [(max(span.ended, math.nextafter(span.began, math.inf)), False, span) for span in spans]
    began_ns: dict[Span, int] = {}
    reached_ns = 0
    for _, is_entry, span in sorted(entries + exits, key=lambda event: event[:2]):
        length_ns = round(((span.gpu_ms or 0.0) + span.gpu_away_ms) * 1e6)
        if not is_entry:
            reached_ns = max(began_ns[span] + length_ns, reached_ns + 1)
            yield _Slice(began_ns[span], reached_ns, span)
            continue
        seen_ns = round(span.began * 1e9)
        if span.lag_ms is not None:
            seen_ns = round(span.ended * 1e9 + span.lag_ms * 1e6) - length_ns
        reached_ns = began_ns[span] = max(seen_ns, reached_ns + 1)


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

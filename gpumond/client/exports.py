"""Results as files and data frames."""

import csv
import dataclasses
import io
import json
import os
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from gpumond.client.results import Occurrence, Summary
from gpumond.client.spans import Span
from gpumond.logs.files import replacing
from gpumond.model.errors import SettingError
from gpumond.model.region_stats import RegionStats, Site
from gpumond.model.region_summary import summarize
from gpumond.model.text import csv_literal

SAVE_FORMAT = 1

_SUMMARY_COLUMNS = list(summarize(Site(""), RegionStats()).flat())


def dataframe(results: Summary | Sequence[Occurrence]) -> Any:
    try:
        import pandas
    except ImportError as error:
        raise ImportError("to_dataframe() needs pandas. Run: pip install pandas") from error
    if isinstance(results, Summary):
        rows = [region.flat() for region in results.values()]
        return pandas.DataFrame(rows, columns=_SUMMARY_COLUMNS).set_index("path")
    columns = [field.name for field in dataclasses.fields(Occurrence)]
    return pandas.DataFrame(map(vars, results), columns=columns)


def save(path: Path, summary: Summary, history: Sequence[Occurrence]) -> None:
    encoders = {".json": _json, ".pt": _torch}
    suffix = path.suffix.lower()
    if suffix == ".csv":
        _replace(path, _csv(summary))
    elif suffix in encoders:
        _replace(path, encoders[suffix](_document(summary, history)))
    else:
        raise SettingError(
            f"Cannot tell a format from {path.name!r}. End it in .json, .csv or .pt."
        )


def _document(summary: Summary, history: Sequence[Occurrence]) -> dict[str, Any]:
    return {
        "format": SAVE_FORMAT,
        "total_gpu_ms": summary.total_gpu_ms,
        "total_host_ms": summary.total_host_ms,
        "counts": summary.counts,
        "per_second": summary.per_second,
        "regions": {path: dataclasses.asdict(region) for path, region in summary.items()},
        "history": [dict(vars(occurrence)) for occurrence in history],
    }


def _json(document: dict[str, Any]) -> bytes:
    return json.dumps(document).encode()


def _torch(document: dict[str, Any]) -> bytes:
    try:
        import torch
    except ImportError as error:
        raise ImportError("Saving a .pt file needs torch. Use .json or .csv instead.") from error
    buffer = io.BytesIO()
    torch.save(document, buffer)
    return buffer.getvalue()


def _csv(summary: Summary) -> bytes:
    text = io.StringIO(newline="")
    writer = csv.writer(text)
    writer.writerow(_SUMMARY_COLUMNS)
    writer.writerows(map(csv_literal, region.flat().values()) for region in summary.values())
    return text.getvalue().encode()


def save_trace(path: Path, spans: Sequence[Span]) -> None:
    _replace(path, _json({"displayTimeUnit": "ms", "traceEvents": list(_trace_events(spans))}))


def _trace_events(spans: Sequence[Span]) -> Iterator[dict[str, Any]]:
    origin = min((span.began for span in spans), default=0.0)
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    slices: dict[str, list[tuple[float, float, Span]]] = {}
    for span in spans:
        began_ms, ended_ms = (span.began - origin) * 1e3, (span.ended - origin) * 1e3
        track = f"Host: {names.get(span.thread, span.thread)}"
        slices.setdefault(track, []).append((began_ms, ended_ms, span))
        if span.gpu_ms is not None and span.lane is not None:
            track = f"GPU {span.lane.gpu.number}: stream {span.lane.stream.cuda_stream:#x}"
            whole_ms = span.gpu_ms + span.gpu_away_ms
            ended_ms = began_ms + whole_ms if span.lag_ms is None else ended_ms + span.lag_ms
            slices.setdefault(track, []).append((ended_ms - whole_ms, ended_ms, span))
    rows = ((track, row) for track in slices for row in _nested_rows(slices[track]))
    for number, (track, row) in enumerate(rows, 1):
        place = {"pid": os.getpid(), "tid": number}
        yield {"ph": "M", "name": "thread_name", "args": {"name": track}, **place}
        for began_ms, ended_ms, span in row:
            began_us, ended_us = round(began_ms * 1e3, 3), round(ended_ms * 1e3, 3)
            times = {"ts": began_us, "dur": round(ended_us - began_us, 3)}
            details = {"step": span.step, "occurrence": span.occurrence}
            yield {"ph": "X", "name": span.node.site.path, "args": details, **times, **place}


def _nested_rows(slices: list[tuple[float, float, Span]]) -> list[list[tuple[float, float, Span]]]:
    """Perfetto drops a slice that overlaps another without nesting: those get further rows."""
    rows: list[tuple[list[tuple[float, float, Span]], list[float]]] = []  # with their open ends
    for each in sorted(slices, key=lambda each: (each[0], -each[1])):
        began, ended, _ = each
        for row in rows:
            while row[1] and row[1][-1] <= began:
                row[1].pop()
            if not row[1] or ended <= row[1][-1]:
                break
        else:
            rows.append(row := ([], []))
        row[0].append(each)
        row[1].append(ended)
    return [row for row, _ in rows]


def _replace(path: Path, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)

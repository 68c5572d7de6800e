"""Results as files and data frames."""

import csv
import dataclasses
import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gpumond.client.output.perfetto import trace_events
from gpumond.client.record.marks import FinishedRegion
from gpumond.client.results import Occurrence, Summary
from gpumond.logs.disk.files import replacing
from gpumond.model.errors import SettingError
from gpumond.model.printing.text import csv_literal
from gpumond.model.region_stats import RegionStats, Site
from gpumond.model.region_summary import Amounts, RegionSummary, Times, summarize

SAVE_VERSION = 1


def _flat(region: RegionSummary) -> dict[str, Any]:
    """One row of a table, with the same columns whatever was measured."""
    row: dict[str, Any] = {}
    for name, value in dataclasses.asdict(region).items():
        if not name.endswith(("_ms", "_mib")):
            row[name] = value
            continue
        for figure in dataclasses.fields(Times if name in ("gpu_ms", "host_ms") else Amounts):
            row[f"{name}_{figure.name}"] = value and value[figure.name]
    return row


_SUMMARY_COLUMNS = list(_flat(summarize(Site(""), RegionStats())))


def dataframe(results: Summary | Sequence[Occurrence]) -> Any:
    try:
        import pandas
    except ImportError as error:
        raise ImportError("to_dataframe() needs pandas. Run: pip install pandas") from error
    if isinstance(results, Summary):
        rows = map(_flat, results.values())
        return pandas.DataFrame(rows, columns=_SUMMARY_COLUMNS).set_index("path")
    columns = [field.name for field in dataclasses.fields(Occurrence)]
    return pandas.DataFrame(map(vars, results), columns=columns)


def save(path: Path, summary: Summary, history: Sequence[Occurrence]) -> None:
    match path.suffix.lower():
        case ".csv":
            _replace(path, _csv(summary))
        case ".json":
            _replace(path, json.dumps(_document(summary, history)).encode())
        case ".pt":
            _replace(path, _torch(_document(summary, history)))
        case _:
            hint = "End it in .json, .csv or .pt."
            raise SettingError(f"Cannot tell a format from {path.name!r}. {hint}")


def _document(summary: Summary, history: Sequence[Occurrence]) -> dict[str, Any]:
    return {
        "version": SAVE_VERSION,
        "total_gpu_ms": summary.total_gpu_ms,
        "total_host_ms": summary.total_host_ms,
        "counts": summary.counts,
        "per_second": summary.per_second,
        "regions": {path: dataclasses.asdict(region) for path, region in summary.items()},
        "history": [dict(vars(occurrence)) for occurrence in history],
    }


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
    writer.writerows(map(csv_literal, _flat(region).values()) for region in summary.values())
    return text.getvalue().encode()


def save_trace(path: Path, regions: Sequence[FinishedRegion]) -> None:
    events = list(trace_events(regions))
    _replace(path, json.dumps({"displayTimeUnit": "ms", "traceEvents": events}).encode())


def _replace(path: Path, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)

"""The client's scalars: their tags, meanings and values."""

import re
import zlib
from collections.abc import Iterator, Mapping

from gpumond.model.metrics.catalogue import FIRST_SCREEN
from gpumond.model.points import Allocator, Pauses, Throughput
from gpumond.model.region_stats import RegionStats, Site

_PER_STEP = "Total per step; outside steps, mean per call."
_STEP_TAG = f"{FIRST_SCREEN}step_ms"
_MEANINGS = {
    _STEP_TAG: "Mean time of a training step: on the GPU if it was timed there, else on the host.",
    "gpu_ms": f"Time on the CUDA stream, idle gaps included. {_PER_STEP}",
    "host_ms": f"Wall time on the calling thread. {_PER_STEP}",
    "calls": "Calls per step; outside steps, calls since the last point.",
    "lag_ms": "Mean time from the host leaving the region to the GPU leaving it.",
    "memory_cuda_delta_mib": "Mean change of allocated CUDA memory in a call. May be sampled.",
    "memory_cuda_peak_mib": "Most CUDA memory known to be allocated above the level at entry.",
    "memory_rss_delta_mib": "Mean change of resident host memory in a call. May be sampled.",
    "per_second": "What timer.count() was given, per second of the steps' time.",
    "cuda/allocated_mib": "Memory in tensors. One reading, between steps if there are any.",
    "cuda/reserved_mib": "Memory that torch's allocator holds. One reading.",
    "cuda/retries": "Times so far that the allocator had to empty its cache and try again.",
    "process/rss_mib": "Resident host memory. One reading.",
    "process/gc_ms": "Total time in Python's garbage collector since the last point.",
}
_DETAILS = ("calls/", "lag_ms/", "memory_", FIRST_SCREEN)
_MLFLOW_KEY_LENGTH = 250

TaggedValues = Iterator[tuple[str, float]]


def describe(tag: str) -> str:
    return _MEANINGS.get(tag) or _MEANINGS.get(tag.partition("/")[0], "")


def is_detail(tag: str) -> bool:
    """Whether a long run may leave this scalar out of most points."""
    return tag.startswith(_DETAILS)


def mlflow_key(tag: str) -> str:
    """MLflow takes few marks, no part that is a step in a file's path, and 250 characters.

    A key that had to change ends in a checksum of its tag, so that no two become one.
    """
    key = re.sub(r"%2F|%25|[^\w./ -]|(?<=/)\.\.?(?=/|$)", "_", tag)
    if key == tag and len(key) <= _MLFLOW_KEY_LENGTH:
        return key
    return f"{key[: _MLFLOW_KEY_LENGTH - 9]}-{zlib.crc32(tag.encode()):08x}"


def region_scalars(site: Site, stats: RegionStats, steps: int | None) -> TaggedValues:
    """`steps` is how many steps the calls were spread over, or None if they lay outside steps."""
    path = site.path
    for group, times in (("gpu_ms", stats.gpu_ms), ("host_ms", stats.host_ms)):
        if times.mean is None:
            continue
        if steps and site.kind != "step":
            yield f"{group}/{path}", times.total * stats.scale / steps
        else:
            yield f"{group}/{path}", times.mean
    step_ms = stats.gpu_ms.mean or stats.host_ms.mean
    if site.kind == "step" and site.in_training_step and step_ms is not None:
        yield _STEP_TAG, step_ms
    yield f"calls/{path}", stats.calls / (steps or 1)
    for group, measure in (
        ("lag_ms", stats.lag_ms),
        ("memory_cuda_delta_mib", stats.cuda_delta_mib),
        ("memory_rss_delta_mib", stats.rss_delta_mib),
    ):
        if measure.mean is not None:
            yield f"{group}/{path}", measure.mean
    if stats.cuda_peak_mib.measured:
        yield f"memory_cuda_peak_mib/{path}", stats.cuda_peak_mib.maximum


def rates(throughput: Mapping[str, Throughput]) -> TaggedValues:
    """Each count per second, under its name, which a phase prefixes."""
    for phase, counted in throughput.items():
        for name, amount in counted.counts.items() if counted.seconds > 0 else ():
            yield f"{phase}/{name}" if phase else name, amount / counted.seconds


def throughput_scalars(throughput: Mapping[str, Throughput]) -> TaggedValues:
    return ((f"per_second/{name}", rate) for name, rate in rates(throughput))


def level_scalars(
    allocator: Allocator | None, rss_mib: float | None, pauses: Pauses | None
) -> TaggedValues:
    if allocator is not None:
        yield "cuda/allocated_mib", allocator.allocated_mib
        yield "cuda/reserved_mib", allocator.reserved_mib
        if allocator.retries is not None:
            yield "cuda/retries", allocator.retries
    if rss_mib is not None:
        yield "process/rss_mib", rss_mib
    if pauses is not None:
        yield "process/gc_ms", pauses.total_ms

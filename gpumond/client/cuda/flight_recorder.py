"""Reading torch's Flight Recorder, which lists this process's latest collectives.

The calls are private. Where torch lacks them, or the recorder is off, there are no collectives.
"""

import contextlib
import math
import pickle
from collections.abc import Iterator, Mapping
from typing import Any

from gpumond.client.cuda.torch_calls import distributed_rank, loaded_torch, private_call
from gpumond.model.heartbeats import Collective

_DUMPS = ("_dump_fr_trace", "_dump_nccl_trace")  # NCCL has a recorder of its own


def collective_counts() -> list[tuple[int, int]]:
    """How many have been enqueued, and completed, in each process group. It takes 0.1 ms."""
    groups = (each for dump in _dumps(entries=False) for each in dump.get("pg_status", {}).values())
    return list(map(_counts, groups))


def recorded_collectives() -> list[Collective]:
    """Oldest first. It takes 40 ms, and with NCCL it queries CUDA events."""
    found = [
        (entry.get("time_created_ns", 0), _collective(entry, dump.get("pg_status", {})))
        for dump in _dumps(entries=True)
        for entry in dump.get("entries", ())
    ]
    return [collective for _, collective in sorted(found, key=lambda each: each[0])]


def _dumps(*, entries: bool) -> Iterator[Mapping[str, Any]]:
    if distributed_rank() is None:
        return
    c10d = private_call(loaded_torch(), "_distributed_c10d", None)
    for name in _DUMPS:
        with contextlib.suppress(AttributeError, TypeError, RuntimeError):
            dump = getattr(c10d, name)(includeCollectives=entries, includeStackTraces=False)
            yield pickle.loads(dump)


def _counts(status: Mapping[str, Any]) -> tuple[int, int]:
    return int(status["last_enqueued_collective"]), int(status["last_completed_collective"])


def _collective(entry: Mapping[str, Any], statuses: Mapping[str, Any]) -> Collective:
    """gloo leaves `state` at "scheduled", and only retires what is done."""
    is_done = entry.get("retired") or entry.get("state") == "completed"
    if status := statuses.get(str(entry.get("pg_id"))):
        enqueued, completed = _counts(status)
        is_done = is_done or completed >= enqueued
    return Collective(
        name=str(entry.get("profiling_name", "")).rpartition(":")[2] or "collective",
        number=int(entry.get("p2p_seq_id" if entry.get("is_p2p") else "collective_seq_id", 0)),
        group=str(entry.get("process_group", [""])[0]),
        elements=sum(map(math.prod, entry.get("input_sizes", ()))),
        is_done=bool(is_done),
    )

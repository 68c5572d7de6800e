"""Reading torch's Flight Recorder, which lists this process's latest collectives.

The calls are private. Where torch lacks them, or the recorder is off, there are no collectives.
"""

import contextlib
import math
import pickle
from collections.abc import Iterator, Mapping
from typing import Any

from gpumond.client.cuda.torch_calls import distributed_rank, loaded_torch, private_call
from gpumond.model.health.heartbeats import Collective

_RECORDERS = ("_dump_fr_trace", "_dump_nccl_trace")  # NCCL has one of its own

_Fields = Mapping[str, Any]


def collective_counts() -> list[tuple[int, int]]:
    """The numbers of the last enqueued and completed in each process group. It takes 0.1 ms."""
    dumps = (_dump(recorder, entries=False) for recorder in _RECORDERS)
    return [counts for dump in dumps for counts in _counts(dump).values()]


def recorded_collectives() -> list[Collective]:
    """Oldest first. It takes 40 ms, and with NCCL it queries CUDA events."""
    dumps = (_dump(recorder, entries=True) for recorder in _RECORDERS if _retires(recorder))
    found = [each for dump in dumps for each in _collectives(dump)]
    return [collective for _, collective in sorted(found, key=lambda each: each[0])]


def _dump(recorder: str, *, entries: bool) -> _Fields:
    if distributed_rank() is not None:
        c10d = private_call(loaded_torch(), "_distributed_c10d", None)
        with contextlib.suppress(AttributeError, TypeError, RuntimeError):
            dump = getattr(c10d, recorder)(includeCollectives=entries, includeStackTraces=False)
            return dict(pickle.loads(dump))
    return {}


def _counts(dump: _Fields) -> dict[str, tuple[int, int]]:
    return {
        group: (int(status["last_enqueued_collective"]), int(status["last_completed_collective"]))
        for group, status in dump.get("pg_status", {}).items()
    }


def _retires(recorder: str) -> bool:
    """Under TORCH_NCCL_BLOCKING_WAIT nothing is enqueued, and entries outlive their CUDA events."""
    counts = _counts(_dump(recorder, entries=False)).values()
    return bool(counts) and all(enqueued >= 0 for enqueued, _ in counts)


def _collectives(dump: _Fields) -> Iterator[tuple[int, Collective]]:
    """Each with the time when it was made.

    gloo leaves `state` at "scheduled", and only retires. Of a batch of NCCL's calls, which share a
    number, only the last is ever done. A send in a CUDA graph never is.
    """
    entries, counts = dump.get("entries", ()), _counts(dump)
    done = {_call(e) for e in entries if e.get("retired") or e.get("state") == "completed"}
    for entry in entries:
        pg_id, is_paired, number = call = _call(entry)
        enqueued, completed = counts.get(pg_id, (0, -1))
        # Sends have numbers of their own, so a new call may have the number of the one before.
        is_past = enqueued == completed != number
        group = str(entry.get("process_group", [""])[0])
        members = dump.get("pg_config", {}).get(group, {}).get("ranks", "").strip("[]")
        collective = Collective(
            name=str(entry.get("profiling_name", "")).rpartition(":")[2] or "collective",
            number=number,
            group=group,
            elements=sum(map(math.prod, entry.get("input_sizes", ()))),
            is_done=call in done or is_past,
            ranks=len(members.split(",")) if members and not is_paired else 0,
        )
        yield entry.get("time_created_ns", 0), collective


def _call(entry: _Fields) -> tuple[str, bool, int]:
    is_paired = bool(entry.get("is_p2p"))
    number = entry.get("p2p_seq_id" if is_paired else "collective_seq_id", 0)
    return str(entry.get("pg_id")), is_paired, int(number)

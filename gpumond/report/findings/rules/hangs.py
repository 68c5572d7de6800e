"""A job whose ranks have stopped making progress."""

from collections.abc import Iterator

from gpumond.model.health import hang_words
from gpumond.model.health.hangs import Hang, HangCause
from gpumond.model.locations import Location
from gpumond.model.printing import units
from gpumond.report.analyse.account import Account
from gpumond.report.analyse.hangs import hang_of
from gpumond.report.findings.finding import Cost, Finding

_FRAMES_SHOWN = 4
_ADVICE: dict[HangCause, str] = {
    "stuck_loader": (
        "Give what that line waits for a timeout. If it is a lock, a forked worker may have "
        "inherited it held: use multiprocessing_context='spawn'. DataLoader(timeout=...) turns "
        "such a hang into an error."
    ),
    "stuck_code": "See what that line waits for, and give it a timeout.",
    "stuck_gpu": (
        "A kernel does not end. Look for an Xid in the kernel log (dmesg), and find the kernel "
        "with CUDA_LAUNCH_BLOCKING=1."
    ),
    "stuck_collective": (
        "All its ranks have come to that collective, so look at the network and the GPUs: "
        "NCCL_DEBUG=INFO, and the kernel log (dmesg)."
    ),
    "collective_mismatch": (
        "All ranks must make the same collectives, in the same order and of the same size. Look "
        "for one under a condition on the rank or on the data, and for loaders of unequal length."
    ),
    "left_loop": (
        "All ranks must take the same number of steps. Agree on an early stop with a collective, "
        "give each rank as many batches, or use DistributedDataParallel.join()."
    ),
    "ended_rank": (
        "End the job: the collective can never complete. See that rank's output for why it "
        "ended early. Under Slurm, srun --kill-on-bad-exit ends the others when one fails."
    ),
    "before_first_step": (
        "See what that line waits for. If it is the rendezvous, check MASTER_ADDR, MASTER_PORT "
        "and WORLD_SIZE on every host."
    ),
    "silent_rank": (
        "Look at its process with ps. Continue one that is stopped with kill -CONT. For one that "
        "runs, py-spy dump shows the call that keeps the GIL. A full disk silences a rank too."
    ),
    "exception": (
        "Fix that line. So that a failure ends the job, make no barrier or destroy_process_group() "
        "in a finally or except clause, and start threads with daemon=True."
    ),
    "missing_rank": "Name the other hosts' log directories too, or see why it did not start.",
}


def hang(account: Account) -> Iterator[Finding]:
    if (found := hang_of(account.ranks)) is None:
        return
    hung, is_alone = found.hang, len(account.ranks) == 1 and not found.hang.missing
    lasted, first = units.duration(hung.lasted_s, rough=True), next(iter(hung.suspects), None)
    evidence = [*hang_words.details(hung), *_faults(account)]
    cost, weight = Cost(f"no progress for {lasted}"), 5.0
    if found.has_ended:
        evidence.append(f"It ended at about {units.clock(found.at)}, and the run went on.")
        total_s = max(rank.period.length_s for rank in account.ranks)
        weight = min(hung.lasted_s / total_s, 1.0) if total_s else 0.0
        cost = Cost(f"{lasted} ({units.percent(weight)} of the run)", share=weight)
    else:
        evidence += _stack(account, hung)
    yield Finding(
        "hang",
        hang_words.headline(hung, is_alone=is_alone, has_ended=found.has_ended),
        evidence,
        cost,
        _ADVICE[hung.cause],
        region=first.heartbeat.region if first else None,
        rank=hung.rank,
        location=_line(hung),
        cause=hung.cause,
        figures={
            "seconds": hung.lasted_s,
            "step": first.heartbeat.step if first else None,
            "ranks_waiting": len(hung.others),
            "ended": int(found.has_ended),
        },
        weight=weight,
    )


def _line(hung: Hang) -> Location | None:
    if not hung.suspects or hung.cause == "silent_rank" or hung.suspects[0].has_ended:
        return None
    stand = hung.suspects[0].stand
    if hung.cause == "exception" and stand.handling:
        return stand.handling.location
    return stand.location


def _faults(account: Account) -> list[str]:
    return [
        f"{gpu.name}, of rank {units.listed(gpu.ranks)}: {incident.message}"
        for gpu in account.gpus
        for incident in gpu.incidents.values()
        if incident.kind == "xid"
    ][:2]


def _stack(account: Account, hung: Hang) -> list[str]:
    """Of the worker that holds the first suspect up, or else of its thread that trains."""
    for first in hung.suspects[:1]:
        stacks = next(rank.vitals.stacks for rank in account.ranks if rank.number == first.rank)
        if stacks is None or first.waits_for_others:
            continue
        for stack in stacks.threads[:1] if first.stand.worker is None else stacks.workers:
            if first.stand.location in stack.frames and stack.frames[1:]:
                calls = (f"{each.function} ({each})" for each in stack.frames[:_FRAMES_SHOWN])
                return [f"Innermost first: {', '.join(calls)}."]
    return []

"""The failure that ended a job."""

import signal
from collections.abc import Iterator

from gpumond.model.health.hang_words import in_function, ranks_named, where
from gpumond.model.health.hangs import Hang
from gpumond.model.health.heartbeats import Failure
from gpumond.model.printing import units
from gpumond.report.analyse.account import Account
from gpumond.report.analyse.crashes import Crash, EarlyDeath, crash_of, early_death
from gpumond.report.analyse.hangs import hang_of
from gpumond.report.analyse.hardware import Hardware, XidEvent
from gpumond.report.findings.finding import Cost, Finding, quoted

_OOM_KILL_WITHIN_S = 60.0  # torchrun gives the other ranks 30 s to end
_XID_WITHIN_S = 60.0
_AFTER_ANY_KILL = 45  # the Xid with which the driver cleans up
_RAM_FULL_SHARE = 0.95
_SIGKILL = 9
_WEIGHT = 6.0
_OOM_KILL = "The kernel's count of OOM kills on its host rose at that time."
_ADVICE = {
    "exception": "Fix that line. Its traceback is in the program's output.",
    "worker_exception": "Fix the dataset there. With num_workers=0, a debugger can stop at it.",
    "worker_died": (
        "For a bus error, give /dev/shm more room (docker run --shm-size). For a kill, see the "
        "kernel log (dmesg). For a fault in native code, PYTHONFAULTHANDLER=1 prints the line."
    ),
    "out_of_memory": "Use a smaller batch with gradient accumulation, or activation checkpointing.",
    "collective_failed": (
        "No rank here failed before it, so look at the ranks whose logs are elsewhere, and at "
        "the network."
    ),
    "exit_status": "See its output for why it exited.",
    "oom_killer": (
        "Ask for more host memory, or use less: fewer DataLoader workers, a lower "
        "prefetch_factor, and no large Python lists in the dataset."
    ),
    "xid": "Do as the Xid's message says, and resume from a checkpoint from before then.",
    "signal": (
        "For SIGKILL, see the kernel log (dmesg) and the scheduler's. For a fault in native "
        "code, PYTHONFAULTHANDLER=1 prints the line."
    ),
    "vanished": "See the launcher's output, the kernel log (dmesg) and the scheduler's log.",
    "left_loop": (
        "All ranks must take the same number of steps. Agree on an early stop with a collective, "
        "give each rank as many batches, or use DistributedDataParallel.join()."
    ),
    "collective_timeout": "See what held that rank up. If it is only slow, raise the timeout.",
}


def crash(account: Account) -> Iterator[Finding]:
    found = crash_of(account.ranks, account.command_error)
    if not (found and found.is_its_own) and (death := early_death(account.ranks)):
        yield _without_a_log(death)
        return
    if found is None:
        return
    if (hung := hang_of(account.ranks)) and not hung.has_ended and not _led_to(found, hung.hang):
        return  # a timeout or a kill has ended the hang
    rank, failure, last = found.rank, found.rank.vitals.failure, found.rank.vitals.state.heartbeat
    step, region = (failure.step, failure.region) if failure else (last.step, last.region)
    if not failure and found.victims and (theirs := found.victims[0].vitals.failure):
        step = theirs.step  # what a rank logs in its last seconds is lost
    location = failure.location if failure else last.stand and last.stand.location
    cause, reasons = _cause(account, found)
    who = f"Rank {rank.number}" if account.ranks[1:] or rank.number else "The run"
    yield Finding(
        "crash",
        f"{who} {_what_happened(found, cause)}{_when(step, is_exact=failure is not None)}",
        [*_of_failure(failure), *_of_last_sign(found), *reasons, *_of_the_others(found)],
        Cost("the run ended"),
        _ADVICE[cause],
        region=region,
        rank=rank.number,
        location=location or None,
        cause=cause,
        figures={
            "step": step,
            "signal": -found.status if found.status and found.status < 0 else None,
            "worker": failure.worker if failure else None,
        },
        weight=1.5 if cause == "out_of_memory" else _WEIGHT,  # `memory_pressure` says more
    )


def _without_a_log(death: EarlyDeath) -> Finding:
    evidence = ["Its launcher saw that. It had yet to write a log."]
    how, cause = f"by {_signal_name(death.signal)}", "signal"
    if death.signal == _SIGKILL and _is_recent(death.oom_kill_ago_s):
        how, cause, evidence = "for lack of host memory", "oom_killer", [*evidence, _OOM_KILL]
    return Finding(
        "crash",
        f"Rank {death.rank} was killed {how}, early in the run",
        evidence,
        Cost("the run ended"),
        _ADVICE[cause],
        rank=death.rank,
        cause=cause,
        figures={"step": None, "signal": death.signal, "worker": None},
        weight=_WEIGHT,
    )


def _led_to(found: Crash, hang: Hang) -> bool:
    """Whether the others hang because this rank has gone."""
    state = next((each for each in hang.suspects if each.rank == found.rank.number), None)
    if state is None or hang.cause not in ("silent_rank", "ended_rank"):
        return False
    return state.has_ended or (found.manner != "never_came" and state.process in (None, "dead"))


def _what_happened(found: Crash, cause: str) -> str:
    if failure := found.rank.vitals.failure:
        if failure.worker_died:
            return f"lost a DataLoader worker ({failure.worker_died})"
        line = f" {in_function(failure.location)}" if failure.location else ""
        return f"ended with {failure.error}{line}"
    if found.manner == "finished":
        return "left before the others"
    if found.manner == "never_came":
        return "never came to a collective"
    if cause == "oom_killer":
        return "was killed for lack of host memory"
    if found.status is None:
        return "vanished"
    if found.status > 0:
        return f"ended with status {found.status}"
    return f"was killed by {_signal_name(-found.status)}"


def _signal_name(number: int) -> str:
    names = {each.value: each.name for each in signal.Signals}
    return f"signal {number}" + (f" ({names[number]})" if number in names else "")


def _when(step: int | None, *, is_exact: bool) -> str:
    if step is None:
        return ", before the first step" if is_exact else ""
    return f", at step {step:,}" if is_exact else f", at about step {step:,}"


def _cause(account: Account, found: Crash) -> tuple[str, list[str]]:
    """With the evidence for it."""
    vitals, failure = found.rank.vitals, found.rank.vitals.failure
    if failure and found.rank.oom and "outofmemory" in _letters_of(failure):
        return "out_of_memory", []
    is_lost_worker = failure and failure.worker_died == "Killed"
    may_be_killed = found.manner == "vanished" and found.status in (None, -_SIGKILL)
    if (may_be_killed or is_lost_worker) and _saw_oom_kill(account, found):
        return "oom_killer", [_OOM_KILL]
    for gpu in account.gpus_of(found.rank):
        if xid := _xid_near(gpu, vitals.failed_at if failure else vitals.state.heard_at):
            return "xid", [f"{gpu.name} at {units.clock(xid.wall_time, date=False)}: {xid.message}"]
    if failure and failure.worker_died:
        return "worker_died", []
    if failure and failure.worker is not None:
        return "worker_exception", []
    if failure:
        return "collective_failed" if failure.reason else "exception", []
    if found.manner == "vanished":
        return "signal" if found.status else "vanished", _of_ram(account, found) * may_be_killed
    causes = {"finished": "left_loop", "never_came": "collective_timeout"}
    return causes.get(found.manner, "exit_status"), []


def _letters_of(failure: Failure) -> str:
    return f"{failure.error}{failure.message}".lower().replace(" ", "")


def _saw_oom_kill(account: Account, found: Crash) -> bool:
    """The rank's launcher may have, or a rank of its host as that failed."""
    near = [rank for rank in account.ranks if rank.process.host == found.rank.process.host]
    witnesses = [found.rank.exit, *(rank.vitals.failure for rank in near)]
    return any(_is_recent(each.oom_kill_ago_s) for each in witnesses if each)


def _is_recent(oom_kill_ago_s: float | None) -> bool:
    return oom_kill_ago_s is not None and oom_kill_ago_s <= _OOM_KILL_WITHIN_S


def _xid_near(gpu: Hardware, wall_time: float) -> XidEvent | None:
    xids = (xid for xid in gpu.xids if xid.code != _AFTER_ANY_KILL)
    return next((xid for xid in xids if abs(xid.wall_time - wall_time) <= _XID_WITHIN_S), None)


def _of_ram(account: Account, found: Crash) -> list[str]:
    host = account.host_of(found.rank)
    used_mib, total_mib = (host and host.peaks.get(f"ram/{n}_mib") for n in ("used", "total"))
    if not used_mib or not total_mib or used_mib < _RAM_FULL_SHARE * total_mib:
        return []
    full = units.percent(used_mib / total_mib)
    return [f"Its host's memory was up to {full} full, so it may have been the OOM killer."]


def _of_failure(failure: Failure | None) -> Iterator[str]:
    if failure is None:
        return
    if failure.message and not failure.error.startswith("status"):
        yield f"{failure.error}: {failure.message.rstrip('.')}."
    if failure.worker is not None:
        yield f"It was raised in DataLoader worker {failure.worker}."
    elif failure.region:
        yield f"It was raised in {quoted(failure.region)}."
    elif failure.worker_died:
        yield "The loop's line says nothing of that: torch raises the error wherever the loop is."
    elif not failure.message:
        yield f"It was a {failure.error}, outside any region."


def _of_last_sign(found: Crash) -> Iterator[str]:
    state = found.rank.vitals.state
    if found.rank.vitals.failure is None:
        stood = f", {where(state)}" if state.heartbeat.stand else ""
        process = f"PID {found.rank.process.pid} on {found.rank.process.host}"
        yield f"It ({process}) last logged at {units.clock(state.heard_at, date=False)}{stood}."
    if found.rivals:
        rivals = ranks_named([rank.number for rank in found.rivals])
        yield f"{rivals} fell silent within seconds of it, and may have been first."


def _of_the_others(found: Crash) -> Iterator[str]:
    if found.victims:
        victims = ranks_named(sorted(rank.number for rank in found.victims))
        yield f"{victims} then failed in a collective."

"""What the daemon saw of one GPU: narrow kernels, heat, neighbours, faults and idle memory."""

from gpumond.model.printing import units
from gpumond.model.samples import Incident
from gpumond.model.xid import APPLICATION_ERRORS, is_only_a_warning
from gpumond.report.analyse import contention
from gpumond.report.analyse.account import Account
from gpumond.report.analyse.crashes import crash_of, in_order_of_failing
from gpumond.report.analyse.hardware import Hardware, ProcessSums
from gpumond.report.findings.finding import Cost, Finding, own_code_of, per_gpu, quoted

NARROW_SHARE = 0.25
IDLE_FROM_S = 300.0

_MOSTLY_IDLE_FROM_S = 5.0
_NO_FAULTS = ("gpu_up", "gpu_changed", "mig_removed")
_INCIDENTS_SHOWN = 6
_XID_WITHIN_S = 60.0
_AFTER_ANY_KILL = 45  # the Xid with which the driver cleans up
_IN_PHASE_SHARE = 0.8
_FAULT_NAMES = {
    "gpu_down": "no answer",
    "ecc": "uncorrectable memory errors",
    "remap_pending": "a bad memory row",
    "remap_failed": "a bad memory row",
}


def _cost(account: Account, gpu: Hardware, share: float) -> Cost:
    """`share` is of the time that `gpu.in_scope` covers."""
    if gpu.training.span_s and account.lead and (profile := account.lead.profile):
        return Cost.of_step(share * profile.step_ms, profile.step_ms)
    lost, watched = units.duration(share * gpu.in_scope.span_s), units.duration(gpu.in_scope.span_s)
    return Cost(f"{lost} of {watched} ({units.percent(share)})", share=share)


@per_gpu
def low_sm_activity(account: Account, gpu: Hardware) -> Finding | None:
    sums = gpu.in_scope
    if not sums.narrow_s or sums.narrow_s < NARROW_SHARE * sums.span_s:
        return None
    busy, sm = sums.mean("utilization"), sums.mean("utilization/sm")
    evidence = [f"Utilization reads {busy:.0f}%, but only {sm:.1f}% of its SMs have work."]
    profile = next((rank.profile for rank in account.ranks if rank.number in gpu.ranks), None)
    longest = max(profile.work, key=lambda part: part.own_ms) if profile else None
    if longest:
        evidence.append(
            f"Most time goes to {own_code_of(longest)}: {units.millis(longest.own_ms)}."
        )
    return Finding(
        "low_sm_activity",
        f"{gpu.name} is busy with kernels that use little of it",
        evidence,
        _cost(account, gpu, sums.narrow_lost_s / sums.span_s),
        "Find the long, narrow kernels with profile_ops(), and batch their work. With several "
        "GPUs, they may be collectives that wait for the network.",
        region=longest.path if longest else None,
        figures={"utilization": busy, "sm_activity": sm},
    )


@per_gpu
def throttled(account: Account, gpu: Hardware) -> Finding | None:
    sums, (heat, brake) = gpu.in_scope, contention.throttled_percents(gpu)
    slowed = max(heat, brake)
    if slowed < contention.THROTTLED_PERCENT:
        return None
    hottest = gpu.peaks.get("temperature/celsius")
    evidence = [f"It was slowed {slowed:.0f}% of the time."]
    if hottest:
        evidence.append(f"It reached {hottest:.0f} C.")
    alike = (other for other in account.gpus if other.header.gpu_name == gpu.header.gpu_name)
    mean_mhz = sums.mean("clocks/sm_mhz")
    top_mhz = max(other.peaks.get("clocks/sm_mhz", 0.0) for other in alike)
    cost = Cost("not known, since its full clock was never seen")
    if mean_mhz and top_mhz and mean_mhz < 0.99 * top_mhz:
        evidence.append(f"Its clock averaged {mean_mhz:.0f} MHz, against {top_mhz:.0f} at best.")
        busy = (sums.mean("utilization") or 100.0) / 100
        cost = _cost(account, gpu, min(1 - mean_mhz / top_mhz, slowed / 100) * busy)
    cause, advice = "heat", "Have its cooling checked: fans, dust, airflow and the room."
    if brake > heat:
        cause = "a hardware brake"
        advice = "Have its power supply, its cables and its cooling checked."
    return Finding(
        "throttled",
        f"{gpu.name} is slowed by {cause}",
        evidence,
        cost,
        advice,
        figures={"throttled_percent": slowed},
        weight=cost.share or slowed / 400,
    )


@per_gpu
def shared_gpu(account: Account, gpu: Hardware) -> Finding | None:
    sums = gpu.in_scope
    if neighbours := contention.neighbours_on(account, gpu):
        evidence = [_use_of(process, sums.listed_s) for process in neighbours[:3]]
        # The card is sliced by time, so the job would get what the others now take.
        all_busy_s = max(sum(process.busy_s for process in sums.processes.values()), sums.listed_s)
        share = sum(process.busy_s for process in neighbours) / all_busy_s
        cost = Cost(f"{units.memory(sum(each.memory_mib for each in neighbours))} of its memory")
        if share >= contention.NEIGHBOUR_SHARE / 2:
            cost = _cost(account, gpu, share)
    elif count := contention.crowd_on(account, gpu):
        evidence = [
            f"It had up to {count} processes, of which the job accounts for {len(gpu.ranks)}. "
            "The job's PIDs are not the host's, so which are the others is not known."
        ]
        cost = Cost("not known")
    else:
        return None
    return Finding(
        "shared_gpu",
        f"{gpu.name} is shared with another process",
        evidence,
        cost,
        "Move to a card of your own: `gpumond status --free` names the unused ones.",
        weight=cost.share or 0.15,
    )


def _use_of(process: ProcessSums, listed_s: float) -> str:
    text = f"PID {process.pid}, {process.owner}, held up to {units.memory(process.memory_mib)}"
    if process.measured_s:
        text += f", and ran kernels {units.percent(process.busy_s / listed_s)} of the time"
    return f"{text}."


def _is_fault(incident: Incident) -> bool:
    """An application's error is not one. It belongs to the crash of the program that made it."""
    return incident.kind not in _NO_FAULTS and incident.code not in APPLICATION_ERRORS


def _is_down_with_its_card(account: Account, gpu: Hardware) -> bool:
    lost = {card.header.gpu_uuid for card in account.gpus if card.down_s}
    return gpu.header.card_uuid is not None and gpu.header.card_uuid in lost


@per_gpu
def gpu_fault(account: Account, gpu: Hardware) -> Finding | None:
    faults = list(filter(_is_fault, gpu.incidents.values()))
    if not (faults or gpu.down_s) or _is_down_with_its_card(account, gpu):
        return None
    evidence = [units.dated(f.wall_time, f.message, f.count) for f in faults[:_INCIDENTS_SHOWN]]
    cost = "results from then on may be wrong, or the run may have died of it"
    if all(is_only_a_warning(fault.code) for fault in faults):
        cost = "none so far, since programs carry on after it"
    if gpu.down_s:
        evidence.append(f"It did not answer for {units.duration(gpu.down_s)}.")
        cost = f"{units.duration(gpu.down_s)} without the GPU"
    names = [
        f"Xid {f.code}" if f.kind == "xid" else _FAULT_NAMES.get(f.kind, f.kind) for f in faults
    ]
    return Finding(
        "gpu_fault",
        f"{gpu.name} had a fault: {units.listed(list(dict.fromkeys(names))) or 'no answer'}",
        evidence,
        Cost(cost),
        "Do as the message says, and see the kernel log (dmesg). If the card is at fault, keep "
        "jobs off it, and resume from a checkpoint from before then.",
        weight=3.0,
    )


@per_gpu
def application_error(account: Account, gpu: Hardware) -> Finding | None:
    """The Xid behind a failure that only an ending tells of, as for a program without a timer."""
    if crash_of(account.ranks, account.command_error):
        return None
    failed = (rank for rank in in_order_of_failing(account.ranks) if rank.number in gpu.ranks)
    rank = next(failed, None)
    if rank and rank.ending:
        who = f"Rank {rank.number}" if account.ranks[1:] else "The run"
        what, ended = f"{who} ended with {rank.ending.error}", rank.period.until
    elif account.command_error or (account.command and account.command.error):
        what, ended = "A program failed", gpu.period.until
    else:
        return None
    near = (xid for xid in reversed(gpu.xids) if abs(xid.wall_time - ended) <= _XID_WITHIN_S)
    xid = next((x for x in near if x.is_application_error and x.code != _AFTER_ANY_KILL), None)
    if xid is None:
        return None
    return Finding(
        "crash",
        f"{what}, with an application's error on {gpu.name}: Xid {xid.code}",
        [units.dated(xid.wall_time, xid.message, 1)],
        Cost("the run ended"),
        "Do as the Xid's message says. With CUDA_LAUNCH_BLOCKING=1, the traceback names the call.",
        rank=rank.number if rank else None,
        cause="xid",
        weight=3.0,
    )


@per_gpu
def idle_allocation(account: Account, gpu: Hardware) -> Finding | None:
    idling = gpu.longest_idling
    watched_s = gpu.period.until - max(gpu.period.since, gpu.steady_from)
    if idling.span_s < min(IDLE_FROM_S, max(watched_s / 2, _MOSTLY_IDLE_FROM_S)):
        return None
    phase = _phase_lasting(account, _IN_PHASE_SHARE * idling.span_s)
    if phase and idling.span_s < IDLE_FROM_S:
        return None
    evidence = [
        f"From {units.clock(idling.began)}, {units.memory(idling.memory_mib)} stayed in use for "
        f"{units.duration(idling.span_s)}, and no kernel ran."
    ]
    advice = (
        "End the process if it is forgotten or hangs. If it works on the CPU meanwhile, do that "
        "before it takes the GPU."
    )
    if phase:
        evidence.append(f"The phase {quoted(phase)} took about as long.")
        advice = "Do that work in the background, or in a job that needs no GPU."
    elif holder := idling.holder:
        evidence.append(f"PID {holder.pid}, {holder.owner}, held the most.")
    energy = "" if idling.joules is None else f", and {units.energy(idling.joules)}"
    share = min(idling.span_s / gpu.whole.span_s, 1.0)
    return Finding(
        "idle_allocation",
        f"{gpu.name} holds memory and does no work",
        evidence,
        Cost(f"{units.duration(idling.span_s)} of the GPU{energy}", share=share),
        advice,
        figures={"idle_s": idling.span_s, "memory_mib": idling.memory_mib},
        weight=share / 2,  # in a job, a finding about its steps may say why
    )


def _phase_lasting(account: Account, length_s: float) -> str | None:
    for rank in account.ranks:
        for site, stats in rank.steps.outside.items():
            if site.kind == "phase" and stats.host_ms.maximum >= length_s * 1e3:
                return site.path
    return None

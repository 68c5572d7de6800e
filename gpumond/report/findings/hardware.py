"""What the daemon saw of one GPU: hollow work, heat, neighbours, faults and idle memory."""

from gpumond.model import units
from gpumond.model.samples import Owner
from gpumond.report.findings.finding import Cost, Finding, own_code_of, quoted
from gpumond.report.load.case import Case
from gpumond.report.load.hardware import THROTTLED, Hardware, Tenant

HOLLOW_SHARE = 0.25
THROTTLED_PERCENT = 5.0
NEIGHBOUR_SHARE = 0.05
NEIGHBOUR_MEMORY_SHARE = 0.10
IDLE_FROM_S = 300.0

_MOSTLY_IDLE_FROM_S = 5.0
_PRESENT_SHARE = 0.10
_NO_FAULTS = ("gpu_up", "gpu_changed")
_INCIDENTS_SHOWN = 6
_MPS_SERVER = "nvidia-cuda-mps"
_IN_PHASE_SHARE = 0.8


def _cost(case: Case, gpu: Hardware, share: float) -> Cost:
    """`share` is of the time that `gpu.focus` covers."""
    if gpu.training.span_s and case.lead and (profile := case.lead.profile):
        return Cost.of_step(share * profile.step_ms, profile.step_ms)
    lost, watched = units.duration(share * gpu.focus.span_s), units.duration(gpu.focus.span_s)
    return Cost(f"{lost} of {watched} ({units.percent(share)})", share=share)


def low_sm_activity(case: Case, gpu: Hardware) -> Finding | None:
    tally = gpu.focus
    if not tally.hollow_s or tally.hollow_s < HOLLOW_SHARE * tally.span_s:
        return None
    busy, sm = tally.mean("utilization"), tally.mean("utilization/sm")
    evidence = [f"Utilization reads {busy:.0f}%, but only {sm:.1f}% of its SMs have work."]
    profile = next((rank.profile for rank in case.ranks if rank.number in gpu.ranks), None)
    longest = max(profile.work, key=lambda part: part.own_ms) if profile else None
    if longest:
        evidence.append(
            f"Most time goes to {own_code_of(longest)}: {units.millis(longest.own_ms)}."
        )
    return Finding(
        "low_sm_activity",
        f"{gpu.name} is busy with kernels that use little of it",
        evidence,
        _cost(case, gpu, tally.hollow_lost_s / tally.span_s),
        "Find the long, narrow kernels with profile_ops(), and batch their work. With several "
        "GPUs, they may be collectives that wait for the network.",
        region=longest.path if longest else None,
        gpu=gpu.name,
        figures={"utilization": busy, "sm_activity": sm},
    )


def throttled(case: Case, gpu: Hardware) -> Finding | None:
    """A busy card at its power limit is doing all that it was built for, and is no finding."""
    tally = gpu.focus
    heat, brake = (tally.mean(THROTTLED[cause]) or 0.0 for cause in ("thermal", "hardware"))
    slowed = max(heat, brake)
    if slowed < THROTTLED_PERCENT:
        return None
    hottest = gpu.peaks.get("temperature/celsius")
    evidence = [f"It was slowed {slowed:.0f}% of the time."]
    evidence += [f"It reached {hottest:.0f} C."] if hottest else []
    alike = (other for other in case.gpus if other.header.gpu_name == gpu.header.gpu_name)
    mean_mhz = tally.mean("clocks/sm_mhz")
    top_mhz = max(other.peaks.get("clocks/sm_mhz", 0.0) for other in alike)
    cost = Cost("not known, since its full clock was never seen")
    if mean_mhz and top_mhz and mean_mhz < 0.99 * top_mhz:
        evidence.append(f"Its clock averaged {mean_mhz:.0f} MHz, against {top_mhz:.0f} at best.")
        busy = (tally.mean("utilization") or 100.0) / 100
        cost = _cost(case, gpu, min(1 - mean_mhz / top_mhz, slowed / 100) * busy)
    return Finding(
        "throttled",
        f"{gpu.name} is slowed by {'heat' if heat >= brake else 'a hardware brake'}",
        evidence,
        cost,
        "Have its cooling checked: fans, dust, airflow and the room."
        if heat >= brake
        else "Have its power supply, its cables and its cooling checked.",
        gpu=gpu.name,
        figures={"throttled_percent": slowed},
        weight=cost.share or slowed / 400,
    )


def shared_gpu(case: Case, gpu: Hardware) -> Finding | None:
    if case.job is None or not gpu.focus.listed_s:
        return None
    own_pids = {each.pid for each in case.job.processes}
    tally, listed_s = gpu.focus, gpu.focus.listed_s
    if own_pids.isdisjoint(gpu.whole.tenants):
        return _crowded(gpu)
    neighbours = [t for t in tally.tenants.values() if t.pid not in own_pids and _matters(t, gpu)]
    if not neighbours:
        return None
    neighbours.sort(key=lambda tenant: (-tenant.busy_s, -tenant.memory_mib))
    # The card is sliced by time, so the job would get what the others now take.
    all_busy_s = max(sum(tenant.busy_s for tenant in tally.tenants.values()), listed_s)
    share = sum(tenant.busy_s for tenant in neighbours) / all_busy_s
    cost = Cost(f"{units.memory(sum(tenant.memory_mib for tenant in neighbours))} of its memory")
    if share >= NEIGHBOUR_SHARE / 2:
        cost = _cost(case, gpu, share)
    return _sharing(gpu, [_story_of(tenant, listed_s) for tenant in neighbours[:3]], cost)


def _matters(tenant: Tenant, gpu: Hardware) -> bool:
    listed_s = gpu.focus.listed_s
    if (tenant.owner.program or "").startswith(_MPS_SERVER):  # it works for the job
        return False
    if tenant.busy_s >= NEIGHBOUR_SHARE * listed_s:
        return True
    is_large = tenant.memory_mib >= NEIGHBOUR_MEMORY_SHARE * gpu.peaks.get("memory/total_mib", 1e9)
    return tenant.present_s >= _PRESENT_SHARE * listed_s and (is_large or not tenant.measured_s)


def _story_of(tenant: Tenant, listed_s: float) -> str:
    work = f", and ran kernels {units.percent(tenant.busy_s / listed_s)} of the time"
    return (
        f"{_process(tenant.pid, tenant.owner)} held up to {units.memory(tenant.memory_mib)}"
        f"{work if tenant.measured_s else ''}."
    )


def _crowded(gpu: Hardware) -> Finding | None:
    """In a container the job's PIDs are not the driver's, and processes can only be counted."""
    crowds = {size: span_s for size, span_s in gpu.focus.crowds_s.items() if size > len(gpu.ranks)}
    working = sum(_matters(tenant, gpu) for tenant in gpu.focus.tenants.values())
    if sum(crowds.values()) < _PRESENT_SHARE * gpu.focus.listed_s or working <= len(gpu.ranks):
        return None
    evidence = (
        f"It had up to {max(crowds)} processes, of which the job accounts for {len(gpu.ranks)}. "
        "The job's PIDs are not the host's, so which are the others is not known."
    )
    return _sharing(gpu, [evidence], Cost("not known"))


def _sharing(gpu: Hardware, evidence: list[str], cost: Cost) -> Finding:
    return Finding(
        "shared_gpu",
        f"{gpu.name} is shared with another process",
        evidence,
        cost,
        "Move to a card of your own: `gpumond status --free` names the unused ones.",
        gpu=gpu.name,
        weight=cost.share or 0.15,
        explains=("low_sm_activity",),
    )


def gpu_fault(case: Case, gpu: Hardware) -> Finding | None:
    faults = [incident for incident in gpu.incidents.values() if incident.kind not in _NO_FAULTS]
    if not faults and not gpu.down_s:
        return None
    evidence = [
        f"{units.clock(fault.wall_time)}: {fault.message}"
        + (f" This came {fault.count:,} times." if fault.count > 1 else "")
        for fault in faults[:_INCIDENTS_SHOWN]
    ]
    cost = "results from then on may be wrong, or the run may have died of it"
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
        gpu=gpu.name,
        weight=3.0,
    )


_FAULT_NAMES = {
    "gpu_down": "no answer",
    "ecc": "uncorrectable memory errors",
    "remap_pending": "a bad memory row",
    "remap_failed": "a bad memory row",
}


def idle_allocation(case: Case, gpu: Hardware) -> Finding | None:
    idling = gpu.longest_idling
    watched_s = gpu.period.until - max(gpu.period.since, gpu.idle_counts_from)
    if idling.span_s < min(IDLE_FROM_S, max(watched_s / 2, _MOSTLY_IDLE_FROM_S)):
        return None
    phase = _phase_lasting(case, _IN_PHASE_SHARE * idling.span_s)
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
        evidence.append(f"{_process(holder.pid, holder.owner)} held the most.")
    energy = "" if idling.joules is None else f", and {units.energy(idling.joules)}"
    share = min(idling.span_s / gpu.whole.span_s, 1.0)
    return Finding(
        "idle_allocation",
        f"{gpu.name} holds memory and does no work",
        evidence,
        Cost(f"{units.duration(idling.span_s)} of the GPU{energy}", share=share),
        advice,
        gpu=gpu.name,
        figures={"idle_s": idling.span_s, "memory_mib": idling.memory_mib},
        weight=share / 2,  # in a job, a finding about its steps may say why
    )


def _phase_lasting(case: Case, length_s: float) -> str | None:
    regions = ((site, stats) for rank in case.ranks for site, stats in rank.outside.items())
    phases = (
        s.path for s, of in regions if s.kind == "phase" and of.host_ms.maximum >= length_s * 1e3
    )
    return next(phases, None)


def _process(pid: int, owner: Owner) -> str:
    return f"PID {pid}, {owner},"


SLOWING_RULES = (throttled, shared_gpu)
RULES = (*SLOWING_RULES, low_sm_activity, gpu_fault, idle_allocation)

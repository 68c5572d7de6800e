"""How findings bear on one another: which are dropped, which are merged, and in what order."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from gpumond.model.printing import units
from gpumond.report.analyse.account import Account
from gpumond.report.analyse.wall_time import wall_time
from gpumond.report.findings.finding import Finding, FindingKind

_OF_PACE = ("host_sync", "input_bound", "launch_bound")
_SLOW_A_CARD = ("throttled", "shared_gpu")
_OF_MANY_SORTS = ("host_sync", "launch_bound", "stall", "outside_steps", "slow_kernels")
_SWITCHES = ("anomaly_detection", "launch_blocking")
_GPUS_TOLD_APART = 4


def ranked(found: Sequence[Finding], account: Account) -> list[Finding]:
    """Takes all that the rules found. Gives what is worth telling, the gravest first."""
    by_kind = defaultdict(list)
    for finding in _without_effects_of_waiting(found):
        by_kind[_sort_of(finding)].append(_with_causes(finding, found, account))
    told = [each for alike in by_kind.values() for each in _merged(alike, account)]
    told = [finding for finding in told if not any(_absorbs(other, finding) for other in told)]

    steps_share = _share_of_steps(account)

    def of_the_run(finding: Finding) -> float:
        return _weight(finding) * (1.0 if finding.cost.ms_per_step is None else steps_share)

    def place(finding: Finding) -> tuple[float, int]:
        effects = [of_the_run(other) for other in told if other.kind in _effects_of(finding)]
        return max([of_the_run(finding), *effects]), len(effects)

    return [_with_listed_gpu(each, account) for each in sorted(told, key=place, reverse=True)]


def _share_of_steps(account: Account) -> float:
    """Of the run after its start-up, so that a share of a step compares with one of the run."""
    if account.lead is None:
        return 1.0
    wall = wall_time(account.lead)
    return wall.training_s / ((wall.training_s + sum(wall.phases_s.values())) or 1.0)


def _sort_of(finding: Finding) -> object:
    """Findings of one sort are the same thing on different ranks or GPUs."""
    if finding.kind not in _OF_MANY_SORTS:
        return finding.kind
    return finding.kind, finding.cause, finding.location if _is_of_a_line(finding) else None


def _is_of_a_line(finding: Finding) -> bool:
    return finding.location is not None and str(finding.location) in finding.title


def _with_listed_gpu(finding: Finding, account: Account) -> Finding:
    """`gpu` is a label of the report's GPUs. Only one host with no daemon has a bare number."""
    is_listed = any(gpu.name == finding.gpu for gpu in account.gpus)
    is_plain = not account.gpus and not account.has_many_hosts
    return finding if is_listed or is_plain else replace(finding, gpu=None)


def _weight(finding: Finding) -> float:
    if finding.weight is None:
        return finding.cost.share or 0.0
    return finding.weight


def _without_effects_of_waiting(found: Sequence[Finding]) -> list[Finding]:
    """While ranks wait for each other, their GPUs spin in a narrow kernel or stand still."""
    late = {finding.rank for finding in found if finding.kind == "straggler"}
    uneven = [f for f in found if f.kind == "input_bound" and f.rank is None]
    dropped = [f for f in found if f.kind in _OF_PACE and f.rank in late]
    if late or any(finding.kind == "stall" for finding in found):
        dropped, uneven = dropped + uneven, []  # those make the waits for data uneven too
    if late or uneven:
        dropped += [f for f in found if f.kind in ("low_sm_activity", "launch_bound")]
    if any(finding.kind == "hang" and not finding.figures["ended"] for finding in found):
        dropped += [f for f in found if f.kind == "idle_allocation"]
    if uneven:
        dropped += [f for f in found if f.kind == "input_bound" and f.rank is not None]
    return [finding for finding in found if finding not in dropped]


def _with_causes(finding: Finding, found: Sequence[Finding], account: Account) -> Finding:
    """What other findings add to it: a slow card to a straggler, a crash its line, and so on."""
    if finding.kind == "straggler" and (causes := _reasons_to_be_late(finding, found, account)):
        evidence = [*finding.evidence, *(f"{f.title}. {f.evidence[0]}" for f in causes)]
        return replace(finding, evidence=evidence, advice=causes[0].advice)
    if finding.kind == "memory_pressure" and finding.location is None:
        fatal = (f for f in found if f.cause == "out_of_memory" and f.rank == finding.rank)
        return replace(finding, location=next((crash.location for crash in fatal), None))
    if finding.kind == "input_bound":  # a sync takes its share of the wait
        syncs = [f for f in found if f.kind == "host_sync" and f.rank == finding.rank]
        hidden_ms = sum(sync.figures.get("data_wait_ms") or 0.0 for sync in syncs)
        left = 1 - hidden_ms / (finding.cost.ms_per_step or 1.0)
        return replace(finding, weight=_weight(finding) * left)
    if finding.kind == "slowdown" and (causes := [f for f in found if _explains(f, finding)]):
        evidence = [f"{causes[0].placed_title}.", *finding.evidence]
        return replace(finding, evidence=evidence, advice=causes[0].advice, cause=causes[0].cause)
    return finding


def _reasons_to_be_late(
    straggler: Finding, found: Sequence[Finding], account: Account
) -> list[Finding]:
    """A slow card, or a wait for a core that most ranks do not have, and that is long enough."""
    gpus = [gpu.name for gpu in account.gpus if straggler.rank in gpu.ranks]
    causes = [f for gpu in gpus for f in found if f.kind in _SLOW_A_CARD and f.gpu == gpu]
    coreless = [f for f in found if (f.kind, f.cause) == ("launch_bound", "cpu_limit")]
    if len(coreless) <= len(account.profiles) / 2:
        own = [f for f in coreless if f.rank == straggler.rank]
        causes += [f for f in own if _weight(f) >= _weight(straggler) / 2]
    return causes


def _merged(alike: Sequence[Finding], account: Account) -> Sequence[Finding]:
    """Of several findings of one kind, the worst mostly stands for all."""
    worst, *others = sorted(alike, key=_weight, reverse=True)
    if not others or worst.kind == "memory_pressure":
        return [worst]
    if worst.kind == "memory_leak":  # the fastest on a GPU, and the fastest on a host
        places = [f for f in alike if f.gpu], [f for f in alike if not f.gpu]
        return [max(p, key=lambda f: f.figures["mib_per_step"] or 0.0) for p in places if p]
    if worst.kind == "straggler":
        also = f"Also late: rank {units.listed([other.rank for other in others])}."
        return [replace(worst, evidence=[*worst.evidence[:2], also, *worst.evidence[2:]])]
    names: list[object]
    if worst.kind in (*_OF_PACE, *_OF_MANY_SORTS):
        noun, names = "ranks", [finding.rank for finding in alike]
    elif account.job and len(alike) > _GPUS_TOLD_APART and worst.kind != "gpu_fault":
        noun, names = "GPUs", [finding.gpu for finding in alike]
    else:
        return alike
    also = f"This is the worst of {len(alike)} {noun} that have it: {units.listed(names)}."
    return [replace(worst, evidence=[*worst.evidence, also])]


def _explains(finding: Finding, slowdown: Finding) -> bool:
    """Whether it knows the cause at the line or in the region that grew."""
    if finding.cause is None or finding.kind not in _OF_PACE or finding.rank != slowdown.rank:
        return False
    is_same_wait = finding.kind == "input_bound" and finding.region == slowdown.region
    return is_same_wait or (finding.location is not None and finding.location == slowdown.location)


def _absorbs(finding: Finding, other: Finding) -> bool:
    """Whether `other` is mostly the same time, told in a way that says less."""
    is_most = finding is not other and (finding.cost.share or 0.0) >= (other.cost.share or 0.0) / 2
    is_same_line = finding.location is not None and finding.location == other.location
    is_plain_work = other.kind == "launch_bound" and other.cause is None
    is_spread = is_plain_work and not _is_of_a_line(other)
    if finding.cause in _SWITCHES:
        return is_most and (is_spread or other.cause == "unfused_optimizer")
    if finding.cause == "cpu_limit" and finding.kind in _OF_PACE:
        return is_most and is_spread
    if finding.cause == "recompile":
        is_pause = other.kind in ("stall", "slowdown") and other.cause is None
        return is_most and (is_pause or other.kind == "outside_steps")
    if finding.kind == "slowdown":
        is_same = is_same_line or finding.cause == other.cause == "cpu_limit"
        return is_most and (other.kind == "stall" or (is_same and other.kind in _OF_PACE))
    if finding.kind == "stall":  # a rank that is late because it pauses is reported for that
        is_late = other.kind == "straggler" and finding.rank == other.rank
        is_collecting = finding.cause == "garbage_collection" and is_plain_work
        return is_most and (is_late or is_collecting or (is_same_line and is_plain_work))
    if finding.cause == "worker_restart":
        return is_most and other.cause == "worker_restart" and _weight(finding) > _weight(other)
    return False


def _effects_of(finding: Finding) -> tuple[FindingKind, ...]:
    """The kinds that are its effects, or its details, and so come after it."""
    if finding.kind == "straggler":
        return "throttled", "shared_gpu"
    if finding.kind == "hang":
        return ("stall",)
    if finding.kind == "shared_gpu":
        return ("low_sm_activity",)
    if finding.kind == "memory_leak" and finding.gpu:
        return ("memory_pressure",)
    if finding.kind == "memory_pressure" and finding.figures.get("retries"):
        return ("stall",)
    if finding.kind == "idle_allocation":
        return ("gpu_idle",)
    return ()

"""Time that is not training: phases, the gaps between loops, a long start, or no steps at all."""

from collections.abc import Iterator
from dataclasses import replace

from gpumond.model.printing import units
from gpumond.model.probes import LOADING, Stacks
from gpumond.model.roles import role_of_path
from gpumond.report.analyse.account import Account
from gpumond.report.analyse.probe_log import busiest_line, ms_of
from gpumond.report.analyse.ranks import Rank
from gpumond.report.analyse.wall_time import WallTime, wall_time
from gpumond.report.findings.finding import Cost, Finding, quoted
from gpumond.report.findings.rules.loader_advice import with_loader_advice

OUTSIDE_SHARE = 0.25
LONG_START_S = 300.0
IDLE_SHARE = 0.5

_LEAST_S = 1.0
_LINE_SHARE = 0.1  # of a start-up
_PAID_ONCE = 0.01  # so that in a short trial, what every step pays comes first
_LEAST_WATCHED_S = 3.0
_BETWEEN, _COMPILE = "", "compile"
_ADVICE = {
    "eval": "Evaluate less often or on fewer samples, with a larger batch, or in a job of its own.",
    "save": "Save less often, or in the background, with distributed.checkpoint.async_save.",
    _COMPILE: (
        "Keep the compiler's cache from run to run (TORCHINDUCTOR_CACHE_DIR), or compile one "
        "repeated block rather than the whole model. A run this short may be faster without."
    ),
}


def outside_steps(account: Account) -> Iterator[Finding]:
    if (lead := account.lead) is None or lead.profile is None:
        return
    wall = wall_time(lead)
    parts, running_s = _parts(lead, wall), wall.total_s - wall.startup_s
    outside_s = min(sum(parts.values()), running_s)
    if outside_s < max(OUTSIDE_SHARE * running_s, _LEAST_S):
        return
    largest, *others = sorted(parts, key=parts.__getitem__, reverse=True)
    stacks, share = _stacks_in(lead, largest), outside_s / running_s
    times = [
        f"{_name(part)} {units.duration(parts[part])}"
        for part in (largest, *others)
        if parts[part] >= outside_s / 20
    ]
    finding = Finding(
        "outside_steps",
        f"{units.percent(parts[largest] / running_s)} of the run goes to {_name(largest)}",
        [f"Of the {units.duration(running_s)} after start-up: {units.listed(times)}."],
        Cost(f"{units.duration(outside_s)} without training ({units.percent(share)})", share=share),
        _ADVICE.get(largest if largest == _COMPILE else role_of_path(largest))
        or "Do that work less often, in the background, or in a job that needs no GPU.",
        region=largest if largest in wall.phases_s else _longest_region(lead, largest, parts),
        rank=lead.number,
        location=busiest_line(stacks),
        figures={"outside_s": outside_s},
        weight=share * _PAID_ONCE if largest == _COMPILE else share,
    )
    loading = {stack: time for stack, time in stacks.items() if stack.activity in LOADING}
    if largest == _BETWEEN and ms_of(loading) > ms_of(stacks) / 2:
        finding = with_loader_advice(finding, account, lead, loading)
    elif ms_of(loading) > ms_of(stacks) / 2:
        advice = "Most of that is the wait for its batches: see to that loader's workers."
        finding = replace(finding, advice=advice)
    yield finding


def _parts(rank: Rank, wall: WallTime) -> dict[str, float]:
    """Seconds, by phase. A notebook's rest and a dead job's silence are no part of the run."""
    parts = dict(wall.phases_s)
    if _COMPILE not in parts and rank.probes.compile_ms:  # it lay in steps that the program timed
        parts[_COMPILE] = min(rank.probes.compile_ms / 1e3, wall.training_s)
    untimed_s = wall.untimed_s
    if rank.steps.stacks:
        untimed_s = min(untimed_s, ms_of(_stacks_in(rank, _BETWEEN)) / 1e3)
    elif rank.steps.began:
        after_s = rank.period.until - rank.steps.steady.ended
        untimed_s = max(untimed_s - after_s, 0.0)
    return parts | {_BETWEEN: untimed_s + wall.other_regions_s}


def _stacks_in(rank: Rank, part: str) -> Stacks:
    if part == _COMPILE:
        return rank.probes.compiled_at
    phases = {site.path: site.phase or "" for site in rank.steps.outside}
    return {
        stack: time
        for stack, time in rank.probes.outside.items()
        if f"{phases.get(stack.region, '')}/".startswith(f"{part}/")
    }


def _longest_region(rank: Rank, part: str, parts: dict[str, float]) -> str | None:
    """Of those that lie in no step and no phase, if it holds most of that time."""
    plain = {s.path: stats.host_ms.total for s, stats in rank.steps.outside.items() if not s.phase}
    longest = max(plain, key=plain.__getitem__, default=None)
    return longest if part == _BETWEEN and longest and plain[longest] > parts[part] * 500 else None


def _name(part: str) -> str:
    return {_BETWEEN: "time between the loops", _COMPILE: "compiling"}.get(part) or quoted(part)


def long_start(account: Account) -> Iterator[Finding]:
    if (lead := account.lead) is None or lead.profile is None:
        return
    wall = wall_time(lead)
    if wall.startup_s < LONG_START_S:
        return
    share, stacks = wall.startup_s / wall.total_s, lead.probes.start_up
    finding = Finding(
        "outside_steps",
        f"The start-up takes {units.duration(wall.startup_s)}",
        ["That is from the start of the process to its first step. Each restart pays it again."],
        Cost(f"{units.duration(wall.startup_s)} ({units.percent(share)} of the run)", share=share),
        "Prepare the data once, in a job without a GPU. Keep it and the weights on a local disk.",
        rank=lead.number,
        cause="start_up",
        figures={"outside_s": wall.startup_s},
    )
    line = busiest_line(stacks)
    line_s = ms_of({stack: time for stack, time in stacks.items() if stack.location == line}) / 1e3
    if line and line_s >= _LINE_SHARE * wall.startup_s:
        evidence = [*finding.evidence, f"Of that, {units.duration(line_s)} goes to {line}."]
        finding = replace(finding, evidence=evidence, location=line)
    yield finding


def gpu_idle(account: Account) -> Iterator[Finding]:
    """A command sees GPUs that it does not use, so the busiest stands for it."""
    if account.profiles or not (account.job or account.is_one_command):
        return
    busy = {
        gpu: mean for gpu in account.gpus if (mean := gpu.whole.mean("utilization")) is not None
    }
    if not busy:
        return
    gpu = max(busy, key=busy.__getitem__)
    share, watched_s = 1 - busy[gpu] / 100, gpu.whole.span_s
    if share <= IDLE_SHARE or watched_s < _LEAST_WATCHED_S:
        return
    lead = account.lead
    idle = (
        {s: t for s, t in lead.probes.outside.items() if s.is_queue_empty is not False}
        if lead
        else {}
    )
    yield Finding(
        "gpu_idle",
        f"{gpu.name} stood idle {units.percent(share)} of the time",
        [f"No training step was seen, and kernels ran for {busy[gpu]:.0f}% of the time."],
        Cost(f"{units.duration(share * watched_s)} of {units.duration(watched_s)}", share=share),
        "Check that the model and its data are on the GPU. Do what needs only the CPU in a job "
        "without one. If there is a loop, time it with timer.steps() to learn its lines.",
        gpu=gpu.name,
        location=busiest_line(idle),
        figures={"idle_share": share},
    )

"""What a report could not know, and how to have it next time."""

from collections import Counter
from collections.abc import Iterator

from gpumond.model import units
from gpumond.model.text import counted
from gpumond.report.findings.finding import own_code_of
from gpumond.report.findings.pace import unjudged_region
from gpumond.report.load.case import Case
from gpumond.report.load.ranks import Rank

_COVERED_SHARE = 0.9
_SHORT_BY_S = 15.0  # a daemon's last interval may not have ended
_LEAK_READINGS = 3
_TAGS = {
    "utilization": "Utilization",
    "utilization/sm": "SM activity, which needs NVML and a Hopper card or later,",
    "power/watts": "Power",
    "throttled/thermal_percent": "Throttling",
}


def not_measured(case: Case, dropped: int) -> list[str]:
    notes = [*(_of_job(case, case.lead) if case.lead else ()), *_of_gpus(case)]
    if case.job is None:
        notes.append("Steps and regions are no part of a report on usage.")
    if dropped:
        notes.append(f"{counted(dropped, 'log record')} never reached the disk.")
    return notes


def _of_job(case: Case, lead: Rank) -> Iterator[str]:
    profile = lead.profile
    world_size = max(file.header.world_size or 1 for r in case.ranks for file in r.process.files)
    if missing := sorted(set(range(world_size)) - {rank.number for rank in case.ranks}):
        yield f"Rank {units.listed(missing)} of {world_size}: no logs. Name their directories too."
    if not any(rank.gpus for rank in case.ranks):
        yield "GPU time and CUDA memory: the timer saw no CUDA, and has host time and RSS only."
    if profile is None and any(site.kind == "step" for site in lead.outside):
        yield "Training steps, on which most findings rest: all steps lay inside a timer.phase()."
    elif profile is None:
        yield "Steps, on which most findings rest: none ended. Loop over timer.steps(loader)."
    else:
        yield from _of_steps(lead)
        if part := unjudged_region(case, lead, profile):
            yield f"Whether the GPU idles in {own_code_of(part)}, where its queue runs empty."
    if max(Counter(name for _, name in _runs_of(lead)).values()) > 1:
        yield (
            "The parts of this run, apart: reset(), a falling step or a second Timer began a new "
            "one, and the figures are of all. --since and --until can choose."
        )
    if any(stats.overlapped for stats in [*lead.steps.regions.values(), *lead.outside.values()]):
        yield "Some regions overlapped on their stream, and include each other's GPU time."
    unwatched = [rank.number for rank in case.ranks if not case.gpus_of(rank)]
    if case.gpus and unwatched:
        yield f"The hardware of rank {units.listed(unwatched)}: no daemon logged it."
    elif unwatched and case.has_other_gpus:
        yield "The hardware: none of the GPUs here is known to be this job's. See --by gpu."
    elif unwatched and lead.gpus:
        yield (
            "The hardware (utilization, energy, throttling, other processes, faults): no daemon "
            "logged it. Use `gpumond run`, or name the daemon's directory too."
        )
    elif profile and case.gpus and not any(gpu.training.span_s for gpu in case.gpus):
        yield "The hardware during training alone: no whole sample lies within the steps."


def _runs_of(rank: Rank) -> set[tuple[str, int | None]]:
    """Each of its directories, with the GPU that it is of."""
    return {(file.run, file.header.gpu_index) for file in rank.process.files}


def _of_steps(rank: Rank) -> Iterator[str]:
    profile, log = rank.profile, rank.steps
    assert profile
    if log.includes_warm_up:
        yield "The steps after the warm-up: the run was too short to tell them apart."
    if not profile.data:
        yield 'The wait for input: label it timer("data"), or loop over timer.steps(loader).'
    if not log.steady.counts:
        yield "Throughput, and energy per sample: call timer.count(samples=...) in each step."
    if profile.step.on_gpu and profile.step.lag_ms is None:
        yield "The GPU's lag, which tells host syncs and a launch-bound loop."
    if max((len(levels.items) for levels in log.levels.values()), default=0) < _LEAK_READINGS:
        yield "Memory growth: it takes some seconds of steps after the warm-up."
    if (timed := profile.step.stats.host_ms.measured) < _COVERED_SHARE * profile.steps:
        yield f"Only {timed:,} of {profile.steps:,} steps were timed, so rare pauses may be missed."


def _of_gpus(case: Case) -> Iterator[str]:
    for tag, what in _TAGS.items():
        if names := [gpu.name for gpu in case.gpus if gpu.whole.mean(tag) is None]:
            yield f"{what} of {units.listed(names)}."
    if names := [gpu.name for gpu in case.gpus if not gpu.whole.listed_s]:
        yield f"The processes on {units.listed(names)}."
    if names := [gpu.name for gpu in case.gpus if gpu.header.source == "smi"]:
        yield f"Xid errors of {units.listed(names)}: nvidia-smi does not report them."
    for gpu in case.gpus:
        length_s = case.lead.period.length_s if case.lead else gpu.period.length_s
        if gpu.whole.span_s < min(_COVERED_SHARE * length_s, length_s - _SHORT_BY_S):
            watched = f"{units.duration(gpu.whole.span_s)} of {units.duration(length_s)}"
            yield f"{gpu.name} was watched for only {watched}. Its totals are of that part."

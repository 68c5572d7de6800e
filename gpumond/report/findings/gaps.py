"""What a report could not know, and how to have it next time."""

from collections.abc import Iterator

from gpumond.model.printing import units
from gpumond.model.printing.text import counted
from gpumond.report.analyse.account import Account
from gpumond.report.analyse.ranks import Rank
from gpumond.report.analyse.steps.log import StepLog
from gpumond.report.analyse.steps.profile import StepProfile
from gpumond.report.analyse.wall_time import threads_overlap
from gpumond.report.findings.finding import own_code_of
from gpumond.report.findings.rules.pace import LAUNCH_SHARE

_COVERED_SHARE = 0.9
_SHORT_BY_S = 15.0  # a daemon's last interval may not have ended
_LEAK_READINGS = 3
_TAGS = {
    "utilization": "Utilization",
    "utilization/sm": "SM activity, which needs NVML and a Hopper card or later,",
    "power/watts": "Power",
    "throttled/thermal_percent": "Throttling",
}


def not_measured(account: Account, dropped: int) -> list[str]:
    notes = [*(_of_job(account, account.lead) if account.lead else ()), *_of_gpus(account)]
    if account.job is None:
        notes.append("Steps and regions are no part of a report on usage.")
    if dropped:
        notes.append(f"{counted(dropped, 'log record')} never reached the disk.")
    return notes


def _of_job(account: Account, lead: Rank) -> Iterator[str]:
    profile = lead.profile
    world_size = max(file.header.world_size or 1 for r in account.ranks for file in r.process.files)
    if missing := sorted(set(range(world_size)) - {rank.number for rank in account.ranks}):
        yield f"Rank {units.listed(missing)} of {world_size}: no logs. Name their directories too."
    if not any(rank.gpus for rank in account.ranks):
        yield "GPU time and CUDA memory: the timer saw no CUDA, and has host time and RSS only."
    if profile is None and any(site.kind == "step" for site in lead.steps.outside):
        yield "Training steps, on which most findings rest: all steps lay inside a timer.phase()."
    elif profile is None and lead.source is not None:
        yield (
            "Steps, on which most findings rest: no loop was found that trains or infers. "
            "If there is one, loop over timer.steps(loader)."
        )
    elif profile is None:
        yield "Steps, on which most findings rest: none ended. Loop over timer.steps(loader)."
    else:
        yield from _of_steps(lead.steps, profile, is_found=lead.source is not None)
        long = [part for part in profile.work if part.own_ms >= LAUNCH_SHARE * profile.step_ms]
        emptied = [part for part in long if part.empties_queue]
        yield from _of_probes(lead)
        if emptied and profile.step.on_gpu and account.working_share(lead) is None:
            part = max(emptied, key=lambda part: part.own_ms)
            yield f"Whether the GPU idles in {own_code_of(part)}, where its queue runs empty."
    if lead.steps.loops.has_several:
        yield "Each numbered loop by itself: they are summed, under the first one's name."
    if lead.profile and lead.steps.has_several_loops:
        yield (
            f"The other loops: the step's figures are those of {lead.profile.step.path!r}, which "
            "took the longest. Put a loop that does not train in a timer.phase()."
        )
    if set_back_s := lead.clock.set_back_s:
        yield (
            f"Times of day: the clock was set back by about {units.duration(set_back_s)}. "
            "Some of the hardware's samples may be missing, or be of other moments."
        )
    runs = {(file.run, file.header.gpu_index) for file in lead.process.files}
    if len(runs) > len({gpu for _, gpu in runs}):
        yield (
            "The parts of this run, apart: reset(), a falling step or a second Timer began a new "
            "one, and the figures are of all. --since and --until can choose."
        )
    if any(
        stats.overlapped for stats in [*lead.steps.regions.values(), *lead.steps.outside.values()]
    ):
        yield "Some regions overlapped on their stream, and include each other's GPU time."
    if any(map(threads_overlap, account.ranks)):
        yield (
            "Shares that add up: regions of several threads or tasks overlap, and together take "
            "more time than there is. No share is given as more than 100%."
        )
    unwatched = [rank.number for rank in account.ranks if not account.gpus_of(rank)]
    if account.gpus and unwatched:
        yield f"The hardware of rank {units.listed(unwatched)}: no daemon logged it."
    elif unwatched and account.has_other_gpus:
        yield "The hardware: none of the GPUs here is known to be this job's. See --by gpu."
    elif unwatched and lead.gpus:
        yield (
            "The hardware (utilization, energy, throttling, other processes, faults): no daemon "
            "logged it. Use `gpumond run`, or name the daemon's directory too."
        )
    elif profile and account.gpus and not any(gpu.training.span_s for gpu in account.gpus):
        yield "The hardware during training alone: no whole sample lies within the steps."


def _of_steps(log: StepLog, profile: StepProfile, *, is_found: bool) -> Iterator[str]:
    if log.includes_warm_up:
        yield "The steps after the warm-up: the run was too short to tell them apart."
    if not profile.data and is_found:
        yield (
            "The wait for input: the loop takes nothing from a DataLoader. Whatever makes its "
            "batches lies in the untimed part, or in forward."
        )
    elif not profile.data:
        yield 'The wait for input: label it timer("data"), or loop over timer.steps(loader).'
    if not log.steady.counts:
        yield "Throughput, and energy per sample: call timer.count(samples=...) in each step."
    if profile.step.on_gpu and profile.step.lag_ms is None:
        yield "The GPU's lag, which tells host syncs and a launch-bound loop."
    if max(map(len, log.series.levels().values()), default=0) < _LEAK_READINGS:
        yield "Memory growth: it takes some seconds of steps after the warm-up."
    if (timed := profile.step.stats.host_ms.measured) < _COVERED_SHARE * profile.steps:
        yield f"Only {timed:,} of {profile.steps:,} steps were timed, so rare pauses may be missed."
    elif profile.is_sampled:
        yield "The regions of some steps: a budget left them untimed, so their times are estimates."


def _of_probes(rank: Rank) -> Iterator[str]:
    if rank.lines is None:
        yield "The lines of the program: there are too few stack samples, or `stacks` was off."
    if rank.probes.setup and rank.probes.setup.deterministic:
        yield "What deterministic mode, which is on, costs. Compare a run without it."


def _of_gpus(account: Account) -> Iterator[str]:
    for tag, what in _TAGS.items():
        if names := [gpu.name for gpu in account.gpus if gpu.whole.mean(tag) is None]:
            yield f"{what} of {units.listed(names)}."
    if names := [gpu.name for gpu in account.gpus if not gpu.whole.listed_s]:
        yield (
            f"The processes on {units.listed(names)}: there is no list of them. One is taken at "
            "most every 5 s, and those of a job's start-up do not count."
        )
    if names := [gpu.name for gpu in account.gpus if gpu.header.source == "smi"]:
        yield f"Xid errors of {units.listed(names)}: nvidia-smi does not report them."
    for gpu in account.gpus:
        length_s = account.lead.period.length_s if account.lead else gpu.period.length_s
        if gpu.whole.span_s < min(_COVERED_SHARE * length_s, length_s - _SHORT_BY_S):
            watched = f"{units.duration(gpu.whole.span_s)} of {units.duration(length_s)}"
            yield f"{gpu.name} was watched for only {watched}. Its totals are of that part."

"""Memory that grows with every step, and memory that runs out."""

import itertools
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from gpumond.model.captures import LineMemory
from gpumond.model.points import Ending
from gpumond.model.printing import units
from gpumond.model.printing.text import counted
from gpumond.report.analyse.account import Account
from gpumond.report.analyse.ranks import CudaMemory, Rank
from gpumond.report.analyse.steps.log import CHILDREN, RSS
from gpumond.report.analyse.steps.profile import Part, StepProfile
from gpumond.report.analyse.steps.series import Level
from gpumond.report.findings.finding import Cost, Finding, own_code_of, quoted

NEAR_LIMIT_SHARE = 0.92
LEAK_FROM_CUDA_MIB = 8.0
LEAK_FROM_RSS_MIB = 50.0  # the C allocator and Python's caches grow by less, by themselves
LEAK_FILLS_WITHIN_S = 30 * 86_400.0

_LINES_NAMED = 3
_NOTABLE_SHARE = 0.1  # of the growth or of the largest, for a line to be named
_URGENT_WITHIN_RUNS = 100  # times as many steps as were seen
_STRETCHES = (8, 4)
_FINEST_STRETCHES = 32
_FEWEST_WITH_RESTARTS = 16  # readings
_LASTING_SHARE = 0.6
_STEADY_SHARE = 0.4
_SETTLES_WITHIN_S, _SETTLES_BY = 120.0, 0.1  # allocators and caches grow so for a while
_ADVICE = (
    "Look for a list, a dict or a running sum that keeps something of every step. Keep "
    "loss.detach() or a number, not a tensor that holds on to its graph."
)
_HOST_LEAKS = {
    RSS: ("Host", "the RSS", _ADVICE),
    CHILDREN: (
        "The workers'",
        "the memory of the child processes",
        "Look for a cache in the data set. Forked workers also copy each Python object that they "
        "read: hold a large index in an array, not in a list or a dict.",
    ),
}
_CAPTURE_ADVICE = " `gpumond run --capture` names the lines that allocate it."
_PRESSURE_ADVICE = (
    "Use a smaller batch with gradient accumulation, activation checkpointing or bf16. If much "
    "more is reserved than allocated, set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."
)


class Growth(NamedTuple):
    mib_per_step: float
    first_mib: float
    last_mib: float
    steps: int


def _growth_of(levels: Sequence[Level]) -> Growth | None:
    """A leak raises the lowest reading of each stretch of the run, at an undiminished rate.

    A single jump does not, nor does a cache that fills. Short stretches find a leak that begins
    late, and long ones a leak that grows only at each evaluation.
    """
    counts = (min(len(levels), count) for count in _STRETCHES)
    return next(filter(None, (_growth_over(levels, count) for count in counts if count > 2)), None)


def _floors(levels: Sequence[Level], count: int) -> list[Level]:
    edges = [round(len(levels) * n / count) for n in range(count + 1)]
    return [min(levels[a:b], key=lambda level: level[1]) for a, b in itertools.pairwise(edges)]


def _growth_over(levels: Sequence[Level], count: int) -> Growth | None:
    floors = _floors(levels, count)
    slopes = [(b[1] - a[1]) / max(b[0] - a[0], 1) for a, b in itertools.pairwise(floors)]
    early, late = slopes[: len(slopes) // 2], slopes[-max(len(slopes) // 2, 2) :]
    rate = statistics.median_low(late)
    is_steady = min(late) > max(_STEADY_SHARE * rate, 0)
    if not is_steady or rate <= _LASTING_SHARE * statistics.median_low(early):
        return None
    steps = levels[-1][0] - floors[0][0]
    without_spikes = _floors(levels, min(len(levels), _FINEST_STRETCHES))
    dip_mib = max(a[1] - b[1] for a, b in itertools.pairwise(without_spikes))
    # Sparse readings of memory that comes and goes can rise by chance.
    return Growth(rate, floors[0][1], levels[-1][1], steps) if rate * steps > 2 * dip_mib else None


def memory_leak(account: Account) -> Iterator[Finding]:
    for rank in account.profiles:
        for name, levels in rank.steps.series.levels().items():
            growth = _growth_of(_usable_worker_levels(levels, rank) if name == CHILDREN else levels)
            if growth and (leak := _leak(account, rank, name, growth)):
                yield leak


def _usable_worker_levels(levels: Sequence[Level], rank: Rank) -> Sequence[Level]:
    """The workers' memory is read at any moment, also as they start or end."""
    if rank.probes.workers_restart and len(levels) < _FEWEST_WITH_RESTARTS:
        return []
    return levels[:-1] if levels[1:] and levels[-1][1] < levels[-2][1] else levels


def _leak(account: Account, rank: Rank, name: str, growth: Growth) -> Finding | None:
    profile = account.profiles[rank]
    on_host, rate = name in (RSS, CHILDREN), growth.mib_per_step
    if rate * growth.steps < (LEAK_FROM_RSS_MIB if on_host else LEAK_FROM_CUDA_MIB):
        return None
    is_young = growth.steps * profile.step_ms < _SETTLES_WITHIN_S * 1e3
    if on_host and is_young and rate * growth.steps < _SETTLES_BY * growth.first_mib:
        return None
    room_mib = _room_mib(account, rank, name)
    steps_left = None if room_mib is None else max(room_mib, 0.0) / rate
    seconds_left = (steps_left or 0.0) * profile.step_ms / 1e3
    if seconds_left > LEAK_FILLS_WITHIN_S:
        return None
    cost = "the memory will run out"
    if rank.oom and not on_host:
        cost, steps_left = "the memory ran out", 0.0
    elif steps_left is not None:
        cost = f"full in {units.number(steps_left)} more steps, or {units.duration(seconds_left)}"
    label = None if on_host else account.label_of(rank, name)
    whose, what, advice = _HOST_LEAKS.get(
        name, ("GPU", f"the memory in tensors on {label}", _ADVICE)
    )
    evidence = [
        f"Between steps, {what} rose "
        f"from {units.memory(growth.first_mib)} to {units.memory(growth.last_mib)} "
        f"in {counted(growth.steps, 'step')}."
    ]
    if on_host and (limit_mib := _limit_mib(rank)):
        evidence.append(f"The job may use {units.memory(limit_mib)}.")
    figure = "rss_delta_mib" if on_host else "cuda_delta_mib"
    growing = None if name == CHILDREN else _growing_region(profile, figure, rate)
    if growing:
        part, kept_mib = growing
        evidence.append(f"It grows by {units.memory(kept_mib)} a step in {own_code_of(part)}.")
    lines = [] if on_host else _growing_lines(account, rank, name, rate)
    if lines:
        parts = [f"{units.memory(line.grown_mib_per_step)} at {line.location}" for line in lines]
        evidence.append(f"Of what a step allocates, this is still held: {units.listed(parts)}.")
    return Finding(
        "memory_leak",
        f"{whose} memory grows by {units.memory(rate)} a step",
        evidence,
        Cost(cost),
        advice if on_host else _with_capture_advice(advice, account),
        region=growing[0].path if growing else None,
        rank=rank.number,
        gpu=label,
        location=lines[0].location if lines else None,
        cause="worker_memory" if name == CHILDREN else None,
        figures={"mib_per_step": rate, "steps_until_full": steps_left},
        weight=1.0 if (steps_left or 0.0) < _URGENT_WITHIN_RUNS * growth.steps else 0.05,
    )


def _lines_of(account: Account, rank: Rank, name: str | None) -> list[LineMemory]:
    """From the rank's latest capture that has any: those of one of its GPUs, or of all."""
    captures = (c for c in reversed(account.captures) if c.rank == rank.number and c.memory)
    lines = next((capture.memory for capture in captures), ())
    if name is not None and len(rank.gpus) > 1:  # with one, the daemon may number it otherwise
        return [line for line in lines if line.gpu == rank.gpus[name].gpu_index]
    return list(lines)


def _growing_lines(account: Account, rank: Rank, name: str, rate: float) -> list[LineMemory]:
    lines = [line for line in _lines_of(account, rank, name) if line.location]
    lines.sort(key=lambda line: line.grown_mib_per_step, reverse=True)
    return [
        line for line in lines[:_LINES_NAMED] if line.grown_mib_per_step > _NOTABLE_SHARE * rate
    ]


def _with_largest_lines(finding: Finding, account: Account, lines: Sequence[LineMemory]) -> Finding:
    largest = sorted((each for each in lines if each.location and each.mib), key=lambda e: -e.mib)
    if not largest:
        return replace(finding, advice=_with_capture_advice(finding.advice, account))
    notable = [
        each for each in largest[:_LINES_NAMED] if each.mib > _NOTABLE_SHARE * largest[0].mib
    ]
    parts = [f"{units.memory(line.mib)} at {line.location}" for line in notable]
    evidence = f"Of what a step allocates, the most is held from: {units.listed(parts)}."
    if older_mib := sum(line.mib for line in lines if line.location is None):
        evidence += (
            f" Weights, optimizer state and all that is older take {units.memory(older_mib)}."
        )
    return replace(finding, evidence=[*finding.evidence, evidence], location=largest[0].location)


def _with_capture_advice(advice: str, account: Account) -> str:
    return advice if account.captures else advice + _CAPTURE_ADVICE


def _growing_region(profile: StepProfile, figure: str, rate: float) -> tuple[Part, float] | None:
    """The region whose own growth is nearest to the leak's: others free what they take."""

    def grown_mib(part: Part) -> float:
        return (getattr(part.stats, figure).mean or 0.0) * part.calls

    own = {p: grown_mib(p) - sum(map(grown_mib, p.children)) for p in profile.parts}
    growing = [(part, mib) for part, mib in own.items() if rate / 2 <= mib <= 4 * rate]
    return min(growing, key=lambda each: max(each[1] / rate, rate / each[1]), default=None)


def _room_mib(account: Account, rank: Rank, name: str) -> float | None:
    """On the host, the less of what the machine and the job's cgroup have left."""
    if memory := rank.cuda.get(name):
        return memory.total_mib and memory.total_mib - _needed_mib(account, rank, memory)
    host, resources, rooms = account.host_of(rank), rank.probes.resources, []
    if host and {"ram/total_mib", "ram/used_mib"} <= host.steady_peaks.keys():
        rooms.append(host.steady_peaks["ram/total_mib"] - host.steady_peaks["ram/used_mib"])
    own_mib = (rank.rss_mib or 0.0) + (resources.children_mib if resources else 0.0)
    if not rooms and (total_mib := rank.process.launch.ram_mib):
        rooms.append(total_mib - own_mib)
    if resources and resources.memory_limit_mib:
        rooms.append(resources.memory_limit_mib - (resources.memory_used_mib or own_mib))
    return min(rooms, default=None)


def _limit_mib(rank: Rank) -> float | None:
    limit_mib = rank.probes.resources and rank.probes.resources.memory_limit_mib
    return limit_mib if limit_mib and limit_mib < (rank.process.launch.ram_mib or 0) else None


def _needed_mib(account: Account, rank: Rank, memory: CudaMemory) -> float:
    """The tensors at their peak, and all else on the card. The allocator's cache can be freed."""
    cards = (gpu for gpu in account.gpus_of(rank) if gpu.header.gpu_uuid == memory.header.gpu_uuid)
    used_mib = next((gpu.steady_peaks.get("memory_used", 0.0) for gpu in cards), 0.0)
    others_mib = max(used_mib - max(memory.reserved_mib, memory.peak_mib), 0.0)
    return min(memory.peak_mib, memory.reserved_mib) + others_mib


def out_of_memory(account: Account) -> Iterator[Finding]:
    for rank in account.ranks:
        if (oom := rank.oom) is None:
            continue
        went_on = oom.step is not None and (rank.steps.last_step or 0) > oom.step
        survived = went_on or (rank.ending == Ending() and not account.command_error)
        region = oom.regions[-1] if oom.regions else None
        when = "" if oom.step is None else f"At step {oom.step:,}: "
        evidence = [when + ". ".join(oom.message.split(". ")[:2]).rstrip(".") + "."]
        if oom.allocator:
            evidence.append(
                f"torch had {units.memory(oom.allocator.allocated_mib)} in tensors, and had "
                f"reserved {units.memory(oom.allocator.reserved_mib)}."
            )
        finding = Finding(
            "memory_pressure",
            f"The GPU ran out of memory{f' in {quoted(region)}' if region else ''}",
            evidence,
            Cost(f"{counted(rank.oom_count, 'error')}, caught" if survived else "the run ended"),
            _PRESSURE_ADVICE,
            region=region,
            rank=rank.number,
            figures={"out_of_memory_errors": rank.oom_count},
            weight=0.3 if survived else 2.0,
        )
        if lines := _lines_of(account, rank, None):
            finding = _with_largest_lines(finding, account, lines)
        yield finding


def short_of_memory(account: Account) -> Iterator[Finding]:
    for rank in account.ranks:
        for name, memory in rank.cuda.items():
            for finding in _shortage(account, rank, account.label_of(rank, name), memory):
                yield _with_largest_lines(finding, account, _lines_of(account, rank, name))


def _shortage(account: Account, rank: Rank, name: str, memory: CudaMemory) -> Iterator[Finding]:
    needed_mib, evidence = _needed_mib(account, rank, memory), []
    share = needed_mib / memory.total_mib if memory.total_mib else None
    if memory.retries > 0:
        evidence.append(
            f"The allocator had to empty its cache {counted(memory.retries, 'time')}, "
            "and each time it waits for the GPU."
        )
    if not evidence and (share or 0.0) < NEAR_LIMIT_SHARE:
        return
    evidence.append(
        f"At the peak, {units.memory(needed_mib)} are needed: {units.percent(share)} of the card. "
        f"torch reserved up to {units.memory(memory.reserved_mib)}."
    )
    yield Finding(
        "memory_pressure",
        f"{name} is {'short of' if memory.retries else 'nearly out of'} memory",
        evidence,
        Cost("a slightly larger batch, or another process, would end the run"),
        _PRESSURE_ADVICE,
        rank=rank.number,
        gpu=name,
        figures={"share_of_memory": share, "retries": memory.retries},
        weight=0.2 if memory.retries else 0.1,
    )

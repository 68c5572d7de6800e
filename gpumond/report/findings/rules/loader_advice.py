"""Why a loop waits for its data, and what would help, going by the loader's settings."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace

from gpumond.model.printing import units
from gpumond.model.printing.text import counted
from gpumond.model.probes import LOADING, Loader, Stacks
from gpumond.report.analyse.account import Account
from gpumond.report.analyse.cpu_use import CpuUse, cpu_use
from gpumond.report.analyse.probe_log import busiest_line, ms_of
from gpumond.report.analyse.ranks import Rank
from gpumond.report.findings.finding import Finding, cores_in_use, more_cores

_BUSY_CPU_PERCENT, _SLOW_DISK_PERCENT = 85.0, 10.0
_HEADROOM = 1.25
_COMPUTING_CORES = 0.5
_LOADER_SETTINGS = "num_workers|persistent_workers|prefetch_factor|pin_memory"
_CHEAPER = "Make a sample cheaper: decode and resize ahead of time, or do that on the GPU."


def with_loader_advice(finding: Finding, account: Account, rank: Rank, stacks: Stacks) -> Finding:
    """`stacks` are the samples of the wait that `finding` is about."""
    finding = _advised(replace(finding, location=busiest_line(stacks)), account, rank, stacks)
    if rank.source == "transformers":  # whose Trainer makes the loader
        return replace(
            finding, advice=re.sub(_LOADER_SETTINGS, r"dataloader_\g<0>", finding.advice)
        )
    made = rank.probes.sources.find(r"\bDataLoader\(")
    if rank.probes.loader and len(made) == 1:
        return replace(finding, evidence=[*finding.evidence, f"A DataLoader is made at {made[0]}."])
    return finding


def _advised(finding: Finding, account: Account, rank: Rank, stacks: Stacks) -> Finding:
    loader, use = rank.probes.loader, cpu_use(rank, account.ranks)
    starting = {s: t for s, t in stacks.items() if s.activity in ("loader_start", "first_batch")}
    if loader and loader.num_workers and ms_of(starting) > ms_of(stacks) / 2:
        return _at_epoch_starts(replace(finding, location=busiest_line(starting)), rank, loader)
    evidence = [*finding.evidence, *_cpu_evidence(account, rank, use)]
    if in_workers := busiest_line(rank.probes.workers):
        evidence.append(f"The workers spend the most time at {in_workers}.")
    finding = replace(finding, evidence=evidence, location=in_workers or finding.location)
    if _has_no_free_core(account, rank, use):
        return _at_the_cpu_limit(finding, use)
    if loader:
        return _with_more_workers(finding, rank, loader, use, stacks)
    if stacks and not any(stack.activity in LOADING for stack in stacks):
        advice = "The loop makes its own batches. Make them in a DataLoader with workers."
        return replace(finding, advice=f"{advice} {_CHEAPER}")
    advice = "If the DataLoader has fewer workers than the job has cores, add some."
    return replace(finding, advice=f"{advice} {_CHEAPER} Keep the data on a local disk.")


def _at_epoch_starts(finding: Finding, rank: Rank, loader: Loader) -> Finding:
    if (restarts := rank.probes.workers_restart) is None:
        restarts = not loader.persistent_workers
    if not restarts:
        evidence = "Most of the wait is for the first batch of an epoch, which is not made ahead."
        advice = "Make that batch cheaper, or an epoch longer, as with a sampler that repeats."
        return replace(finding, evidence=[*finding.evidence, evidence], advice=advice)
    workers = counted(loader.num_workers, "worker")
    advice = "persistent_workers is False. Set it to True, and make the DataLoader only once."
    if loader.persistent_workers:
        advice = "persistent_workers is on, but each epoch has a new DataLoader. Make it only once."
    return replace(
        finding,
        title="The DataLoader restarts its workers in each epoch",
        evidence=[*finding.evidence, f"Most of the wait is for starting {workers} anew."],
        advice=advice,
        cause="worker_restart",
    )


def _has_no_free_core(account: Account, rank: Rank, use: CpuUse | None) -> bool:
    """A busy host is no limit to a job that waits for its storage."""
    loader, host = rank.probes.loader, account.host_of(rank)
    if use and use.is_full and (use.limit < 2 or (loader and loader.num_workers)):
        return True
    is_host_full = host and (host.in_scope.mean("cpu/percent") or 0.0) >= _BUSY_CPU_PERCENT
    return bool(is_host_full) and (use is None or use.cores >= _COMPUTING_CORES)


def _at_the_cpu_limit(finding: Finding, use: CpuUse | None) -> Finding:
    remedy = "Move to a host with more free cores."
    if use and use.is_full:
        remedy = more_cores(use)
    advice = f"More workers cannot help, since no core is free. {remedy} {_CHEAPER}"
    return replace(finding, advice=advice, cause="cpu_limit")


def _with_more_workers(
    finding: Finding, rank: Rank, loader: Loader, use: CpuUse | None, stacks: Stacks
) -> Finding:
    workers, share = loader.num_workers, min(finding.cost.share or 0.0, 0.95)
    if workers and ms_of(rank.probes.workers) < rank.probes.idle_workers_ms:
        advice = (
            "The workers mostly wait, so more cannot help: the time goes to handing batches over. "
            "Return a few large tensors for a batch, rather than many small ones or Python objects."
        )
        return replace(finding, advice=advice, location=busiest_line(stacks))
    wanted = math.ceil(_HEADROOM * (workers or share) / (1 - share))
    if use and use.cores > workers / 2:  # workers that wait for a disk need no core
        wanted = min(wanted, math.floor(use.limit / use.ranks))
    advice = f"num_workers is {workers}. Raise it to {max(wanted, workers + 1)}."
    if loader.is_iterable and workers < 2:
        advice += " First split the data set by get_worker_info(), or each worker gives all of it."
    return replace(finding, advice=f"{advice} {_CHEAPER}", cause="few_workers")


def _cpu_evidence(account: Account, rank: Rank, use: CpuUse | None) -> Iterator[str]:
    if use:
        yield cores_in_use(use)
    host = account.host_of(rank)
    if host is None or (cpu := host.in_scope.mean("cpu/percent")) is None:
        return
    if use is None or (cpu >= _BUSY_CPU_PERCENT and not use.is_full):
        yield f"The host's CPUs are {units.whole(cpu, '%')} busy."
    if (iowait := host.in_scope.mean("cpu/iowait_percent") or 0.0) >= _SLOW_DISK_PERCENT:
        yield f"The host's CPUs wait for a disk {iowait:.0f}% of the time."

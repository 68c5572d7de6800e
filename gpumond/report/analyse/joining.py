"""Filling an account: joining a job's ranks with the GPUs and hosts that they ran on."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gpumond.logs.entries import Header
from gpumond.model.captures import Capture
from gpumond.model.points import Ending
from gpumond.report.analyse.account import Account
from gpumond.report.analyse.hardware import HELD_FROM_MIB, Hardware
from gpumond.report.analyse.ranks import Rank
from gpumond.report.analyse.steps.log import merge_into
from gpumond.report.analyse.usage import GpuTime, UsageSplitter, job_namer, user_of
from gpumond.report.period import Period
from gpumond.report.read.devices import CountedSample, DeviceLog, devices_in, samples_of
from gpumond.report.read.jobs import Job
from gpumond.report.read.records import LogReader

_LOGGED_WITHIN_S = 30.0  # after a crash, the fault that caused it
_UNWATCHED_S = 300.0  # after such a gap, a PID may be another process's


class CandidateGpu(NamedTuple):
    """A logged GPU that a job may have used."""

    device: DeviceLog
    timed_by: list[Rank]
    near: list[Rank]  # on its host: they may use it without timing it, as DataParallel does


def read_job(account: Account, reader: LogReader, job: Job, asked: Period) -> None:
    reader.expect(file for process in job.processes for file in process.files)
    ranks = [Rank(reader, job.ranks[n], asked, account.for_charts) for n in sorted(job.ranks)]
    account.job, account.ranks = job, ranks
    account.captures = _captures(ranks)
    for worker in job.workers:
        for site, stats in Rank(reader, worker, asked, for_charts=False).steps.outside.items():
            merge_into(account.worker_regions, site, stats)
    ended = max(job.period.until, *(rank.clock.highest for rank in ranks))
    period, is_cut = asked.within(Period(job.period.since, ended)), asked.until < job.period.until
    if not is_cut and (silent := [rank for rank in ranks if rank.ending is None]):
        period = _with_silence(reader, silent, period, asked.until)
    ended_well = not account.command_error and all(rank.ending == Ending() for rank in ranks)
    _add_hardware(account, reader, period, 0.0 if ended_well or is_cut else _LOGGED_WITHIN_S)


def _captures(ranks: Iterable[Rank]) -> list[Capture]:
    """The oldest first."""
    timed: list[tuple[float, Capture]] = []
    for rank in ranks:
        runs = list(dict.fromkeys(file.path.parent for file in rank.process.files))
        timed += rank.capture_log.captures(rank.number, runs)
    return [capture for _, capture in sorted(timed, key=lambda each: each[0])]


def _add_hardware(account: Account, reader: LogReader, period: Period, late_s: float) -> None:
    steps = account.lead.steps if account.lead else None

    def read(device: DeviceLog, late_s: float) -> Hardware:
        hardware = Hardware(device.header, steps, account.for_charts)
        for sample in samples_of(reader, device, period, late_s=late_s):
            hardware.add(sample)
        return hardware

    devices = devices_in(reader.daemon_files(Period(period.since, period.until + late_s)))
    candidates = _candidates(devices, account.ranks)
    gpus = [candidate.device for candidate in candidates]
    names = {rank.process.host for rank in account.ranks} | {gpu.header.host for gpu in gpus}
    hosts = [each for each in devices if each.header.role == "host" and each.header.host in names]
    reader.expect(file for device in hosts + gpus for file in device.files)
    used = []
    for device, timed_by, near in candidates:
        gpu = read(device, late_s)
        users = timed_by or [rank for rank in near if _uses(rank, gpu)]
        gpu.ranks = sorted(rank.number for rank in users)
        if gpu.ranks and (gpu.whole.span_s or gpu.incidents):
            used.append(gpu)
    for card in devices:
        if instances := [gpu for gpu in used if _is_part_of(gpu.header, card.header)]:
            for sample in samples_of(reader, card, period, late_s=late_s):
                for instance in instances:
                    instance.add_of_card(sample)
    account.gpus = _without_divided_cards(used)
    account.hosts = [read(host, 0.0) for host in hosts]
    account.has_other_gpus = sum(each.header.role == "gpu" for each in devices) > len(account.gpus)
    _make_names_unique(account)


def _is_part_of(instance: Header, card: Header) -> bool:
    if instance.card_uuid is None:
        return False
    return (instance.host, instance.card_uuid) == (card.host, card.gpu_uuid)


def _without_divided_cards(gpus: Sequence[Hardware]) -> list[Hardware]:
    """A card lists the processes of its MIG instances too. A rank's place is its instance."""
    for card in gpus:
        instances = [gpu for gpu in gpus if _is_part_of(gpu.header, card.header)]
        card.ranks = [rank for rank in card.ranks if not any(rank in i.ranks for i in instances)]
    return [gpu for gpu in gpus if gpu.ranks]


def read_usage(account: Account, reader: LogReader, jobs: Sequence[Job], period: Period) -> None:
    by = account.by = account.by or "gpu"
    devices = [d for d in devices_in(reader.daemon_files(period)) if d.header.role == "gpu"]
    devices = [device for device in devices if device.header.source != "replay"] or devices
    reader.expect(file for device in devices for file in device.files)
    account.gpus = [Hardware(each.header, None, account.for_charts) for each in devices]
    _make_names_unique(account)
    namers = {"job": job_namer(jobs), "user": user_of}
    # While a card has MIG instances, they have the time and the card has only the energy.
    of_divided: dict[str, GpuTime] = defaultdict(GpuTime)
    for device, gpu in zip(devices, account.gpus, strict=True):
        host, namer = gpu.header.host, namers.get(by, gpu.name)
        whole, divided = (UsageSplitter(each, host, namer) for each in (account.usage, of_divided))
        instances = [each for each in devices if _is_part_of(each.header, gpu.header)]
        periods = [file.period for instance in instances for file in instance.files]
        for sample in samples_of(reader, device, period):
            gpu.add(sample)
            splitter = divided if _is_divided(sample, periods) else whole
            splitter.add(_without_mps_server(sample))
        whole.close()
        divided.close()
    for name, use in of_divided.items():
        if use.joules is not None:
            account.usage[name].joules = (account.usage[name].joules or 0.0) + use.joules
    account.gpus = [gpu for gpu in account.gpus if gpu.whole.span_s or gpu.incidents]


def _is_divided(counted: CountedSample, of_instances: Sequence[Period]) -> bool:
    sample = counted.sample
    if "utilization" in sample.values:
        return False
    moment = sample.wall_time
    return any(p.since - sample.span_s < moment < p.until + sample.span_s for p in of_instances)


def _without_mps_server(counted: CountedSample) -> CountedSample:
    """Its work is its clients', so they share the time."""
    processes = counted.sample.processes or ()
    unmeasured = (process for process in processes if process.utilization is None)
    if not any(process.compute and not process.owner.is_mps_server for process in unmeasured):
        return counted  # no client is listed
    others = tuple(process for process in processes if not process.owner.is_mps_server)
    return counted._replace(sample=dataclasses.replace(counted.sample, processes=others))


def _candidates(devices: Sequence[DeviceLog], ranks: Iterable[Rank]) -> list[CandidateGpu]:
    gpus = [CandidateGpu(device, [], []) for device in devices if device.header.role == "gpu"]
    by_uuid, by_host = defaultdict(list), defaultdict(list)
    for gpu in gpus:
        by_uuid[_bare(gpu.device.header.gpu_uuid)].append(gpu)
        by_host[gpu.device.header.host].append(gpu)
    for rank in ranks:
        for gpu in by_host[rank.process.host]:
            gpu.near.append(rank)
        for uuid in {_bare(header.gpu_uuid) for header in rank.gpus.values()} - {None}:
            on_its_host = [g for g in by_uuid[uuid] if g.device.header.host == rank.process.host]
            for gpu in on_its_host or by_uuid[uuid][:1]:  # a container has a host name of its own
                gpu.timed_by.append(rank)
    return [gpu for gpu in gpus if gpu.timed_by or gpu.near]


def _bare(uuid: str | None) -> str | None:
    """CUDA gives a UUID without its prefix, so a timer may have put the wrong one on it."""
    return uuid and uuid.removeprefix("GPU-").removeprefix("MIG-")


def _uses(rank: Rank, gpu: Hardware) -> bool:
    """A process that has merely opened a context on a card does not use it."""
    process = gpu.whole.processes.get(rank.process.pid or -1)
    if process is None:
        return False
    if gpu.header.card_uuid:  # CUDA shows a process only the MIG instances that it was given
        return True
    return not rank.gpus or process.busy_s > 0 or process.memory_mib >= HELD_FROM_MIB


def _with_silence(reader: LogReader, ranks: Sequence[Rank], period: Period, until: float) -> Period:
    """Lengthens the job, and its ranks that never ended, while they are still on their GPUs."""
    after = Period(period.until, until)
    for gpu in _candidates(devices_in(reader.daemon_files(after)), ranks):
        period = Period(period.since, max(period.until, _last_seen(reader, gpu, after)))
    if period.until > after.since:
        for rank in ranks:
            rank.silent_s = period.until - max(rank.clock.highest, rank.process.period.until)
            rank.period = Period(rank.period.since, rank.period.until + rank.silent_s)
    return period


def _last_seen(reader: LogReader, gpu: CandidateGpu, after: Period) -> float:
    """Until when the daemon saw a job after its last record: one that hangs logs nothing."""
    pids = {rank.process.pid for rank in gpu.timed_by or gpu.near}
    seen_at = after.since
    for sample, _, _ in samples_of(reader, gpu.device, after):
        if sample.wall_time - sample.span_s - seen_at > _UNWATCHED_S:
            break
        if sample.processes is not None:
            if pids.isdisjoint(process.pid for process in sample.processes):
                break
            seen_at = min(sample.wall_time, after.until)
    return seen_at


def _make_names_unique(account: Account) -> None:
    """A number alone is ambiguous among hosts, and among jobs that each saw a GPU 0."""
    gpus = account.gpus
    if account.has_many_hosts:
        for gpu in gpus:
            gpu.name += f" of {gpu.header.host}"
    names = [gpu.name for gpu in gpus]
    for gpu in gpus:
        if names.count(gpu.name) > 1 and gpu.header.gpu_uuid:
            gpu.name += f" ({gpu.header.gpu_uuid[:12]})"

"""Which files make a process, which processes make a job, and which job is meant."""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field

from gpumond.model.errors import GpumondError
from gpumond.model.points import Launch
from gpumond.model.printing.units import listed
from gpumond.report.period import Period
from gpumond.report.read.index import LogFile, LogIndex

_THIS_HOST = re.compile(r"localhost|127\.[0-9.]+|0\.0\.0\.0|\[?::1?\]?|")


@dataclass
class JobProcess:
    """A rank, or a DataLoader worker of one."""

    launch: Launch
    host: str
    pid: int | None
    files: list[LogFile] = field(default_factory=list)

    @property
    def job_name(self) -> str:
        return self.files[0].header.job or "unnamed"

    @property
    def rendezvous(self) -> str | None:
        launches = (file.launch for file in self.files if file.launch)
        return next((launch.rendezvous for launch in launches if launch.rendezvous), None)

    @property
    def rank(self) -> int:
        """The last that it had: torch.distributed may be initialised after the first region."""
        return max(self.files, key=lambda file: file.period.until).header.rank or 0

    @property
    def period(self) -> Period:
        began = self.launch.process_began  # its entries are earlier if the clock was set back
        return Period(began, max(began, *(file.period.until for file in self.files)))


@dataclass
class Job:
    """One launch of a program, with all its ranks. Namesakes are NAME#1, NAME#2 and so on."""

    name: str
    period: Period
    ranks: dict[int, JobProcess] = field(default_factory=dict)
    workers: list[JobProcess] = field(default_factory=list)
    world_size: int = 0  # if it is known
    ports: set[str] = field(default_factory=set)  # where its ranks say that they meet
    addresses: set[str] = field(default_factory=set)

    @property
    def first(self) -> JobProcess:
        return next(iter(self.ranks.values()))

    @property
    def processes(self) -> list[JobProcess]:
        return [*self.ranks.values(), *self.workers]

    def ran_beside(self, other: "Job") -> bool:
        """Whether both are of one launch and ran at the same time, as a parent and its child."""
        own, theirs = (
            {(process.host, process.launch.launch) for process in job.processes}
            for job in (self, other)
        )
        return bool(own & theirs) and self.period.meets(other.period)

    def takes(self, part: "Job") -> bool:
        """Whether nothing shows that some ranks which ran at its time are of another launch."""
        return (
            part.ranks.keys().isdisjoint(self.ranks.keys())
            and len(self.ports | part.ports) <= 1
            and len(self.addresses | part.addresses) <= 1
        )

    def add(self, process: JobProcess) -> None:
        self.period = Period(self.period.since, max(self.period.until, process.period.until))
        if process.launch.worker is not None:
            self.workers.append(process)
            return
        self.ranks[process.rank] = process
        sizes = (file.header.world_size or 0 for file in process.files)
        self.world_size = max(self.world_size, *sizes)
        if process.rendezvous:
            address, _, port = process.rendezvous.rpartition(":")
            self.ports.add(port)
            # The first host may call itself otherwise than the others call it.
            if address != process.host and not _THIS_HOST.fullmatch(address):
                self.addresses.add(address)


def _name_or_meeting(job: Job) -> Hashable:
    """Generated names differ between hosts if the launcher is unknown, or around midnight."""
    launch = job.first.launch
    if job.name != launch.launch:
        return job.name, job.world_size
    if job.ports:
        return launch.program, job.world_size, *job.ports
    return id(job)


# What the parts of one launch have in common, the surest sign first.
_SIGNS: Sequence[Callable[[Job], Hashable]] = (
    lambda j: (j.name, j.first.launch.launch, j.first.rendezvous, j.world_size, j.first.host),
    lambda j: (j.name, j.first.launch.launch, j.first.rendezvous),
    lambda j: (j.name, j.first.launch.launch),
    _name_or_meeting,
)


def find_jobs(index: LogIndex) -> list[Job]:
    """Oldest first."""
    processes = sorted(_processes(index), key=lambda process: process.period.since)
    jobs = [_job_of(process) for process in processes if process.launch.worker is None]
    for sign in _SIGNS:
        jobs = _joined(jobs, sign)
    jobs += _add_workers(jobs, [each for each in processes if each.launch.worker is not None])
    jobs.sort(key=lambda job: job.period.since)
    _number_namesakes(jobs)
    return jobs


def _job_of(process: JobProcess) -> Job:
    job = Job(process.job_name, process.period)
    job.add(process)
    return job


def _joined(parts: Iterable[Job], sign: Callable[[Job], Hashable]) -> list[Job]:
    """Each part goes to the latest job that has its sign and takes it. Both are oldest first."""
    jobs = []
    running: dict[Hashable, list[Job]] = defaultdict(list)
    for part in parts:
        alike = running[sign(part)]
        alike[:] = [job for job in alike if job.period.until >= part.period.since]
        if job := next((job for job in reversed(alike) if job.takes(part)), None):
            for process in part.processes:
                job.add(process)
        else:
            alike.append(part)
            jobs.append(part)
    return jobs


def _add_workers(jobs: Iterable[Job], workers: Iterable[JobProcess]) -> list[Job]:
    """Gives a job without ranks for each name under which only workers logged."""
    parents: dict[Hashable, list[tuple[Job, JobProcess]]] = defaultdict(list)
    for job in jobs:
        for rank in job.ranks.values():
            parents[rank.job_name].append((job, rank))
            parents[rank.job_name, rank.launch.launch, rank.host].append((job, rank))
    rankless: dict[str, Job] = {}
    for worker in workers:
        name = worker.job_name
        if found := parents.get((name, worker.launch.launch, worker.host)) or parents.get(name):
            job, _ = max(found, key=lambda pair: _likelihood_as_parent(pair[1], worker))
        else:
            job = rankless.setdefault(name, Job(name, worker.period))
        job.add(worker)
    return list(rankless.values())


def _likelihood_as_parent(rank: JobProcess, worker: JobProcess) -> tuple[bool, bool, float]:
    began = rank.launch.process_began
    return began <= worker.launch.process_began, worker.rendezvous in (None, rank.rendezvous), began


def _number_namesakes(jobs: Iterable[Job]) -> None:
    named: dict[str, list[Job]] = defaultdict(list)
    for job in jobs:
        named[job.name].append(job)
    for namesakes in named.values():
        if len(namesakes) > 1:
            for number, job in enumerate(namesakes, 1):
                job.name += f"#{number}"


def choose_job(jobs: Sequence[Job], wanted: str) -> Job:
    """By its name, as the latest of the launches that share one, or by a part of its name."""
    named = [job for job in jobs if job.name == wanted]
    named = named or [job for job in jobs if job.name.rpartition("#")[0] == wanted]
    if named:
        return named[-1]
    found = [job for job in jobs if wanted in job.name]
    if len(found) == 1:
        return found[0]
    names = listed([job.name for job in reversed(found or jobs)])
    if found:
        raise GpumondError(f"{len(found)} jobs match --run {wanted!r}: {names}. Give more of it.")
    raise GpumondError(f"No job matches --run {wanted!r}. There are: {names or 'none'}.")


def _processes(index: LogIndex) -> Iterable[JobProcess]:
    found: dict[object, list[JobProcess]] = defaultdict(list)
    for file in sorted(index.job_files(), key=lambda file: file.period.since):
        header, launch = file.header, file.launch
        if launch is None:
            index.skip(file.path, "the record of its launch is damaged.")
            continue
        with_pid = found[header.job, header.host, header.pid]  # containers reuse their PIDs
        if not with_pid or launch.process_began > with_pid[-1].period.until:
            with_pid.append(JobProcess(launch, header.host, header.pid))
        with_pid[-1].files.append(file)
    return itertools.chain(*found.values())

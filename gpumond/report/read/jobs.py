"""Which files make a process, which processes make a job, and which job is meant."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from gpumond.model.errors import GpumondError
from gpumond.model.points import Launch
from gpumond.model.units import listed
from gpumond.report.period import Period
from gpumond.report.read.index import LogFile, LogIndex


@dataclass
class JobProcess:
    """A rank, or a DataLoader worker of one."""

    launch: Launch
    host: str
    pid: int | None
    files: list[LogFile] = field(default_factory=list)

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

    def takes(self, process: JobProcess) -> bool:
        """Whether a process of the same name belongs to it. Across hosts, only time can tell."""
        if process.launch.worker is not None:
            return True
        return process.rank not in self.ranks and process.period.since <= self.period.until

    def add(self, process: JobProcess) -> None:
        if process.launch.worker is None:
            self.ranks[process.rank] = process
        else:
            self.workers.append(process)
        self.period = Period(self.period.since, max(self.period.until, process.period.until))


def find_jobs(index: LogIndex) -> list[Job]:
    """Oldest first."""
    named: dict[str, list[Job]] = defaultdict(list)
    for process in sorted(_processes(index), key=lambda process: process.period.since):
        name = process.files[0].header.job or "unnamed"
        launches = named[name]
        if not launches or not launches[-1].takes(process):
            launches.append(Job(name, process.period))
        launches[-1].add(process)
    for launches in named.values():
        if len(launches) > 1:
            for number, job in enumerate(launches, 1):
                job.name += f"#{number}"
    return sorted(itertools.chain(*named.values()), key=lambda job: job.period.since)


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

"""Which files make a process, which processes make a job, and which job is meant."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from gpumond.logs import job_records
from gpumond.logs.reader import read_file
from gpumond.model.errors import GpumondError
from gpumond.model.points import Launch
from gpumond.model.units import listed
from gpumond.report.load.shelf import LogFile, Shelf
from gpumond.report.period import Period


@dataclass
class JobProcess:
    """A rank, or a DataLoader worker of one."""

    launch: Launch
    files: list[LogFile] = field(default_factory=list)
    gpu_memory_mib: dict[int | None, float | None] = field(default_factory=dict)  # by GPU number

    @property
    def host(self) -> str:
        return self.files[0].header.host

    @property
    def pid(self) -> int | None:
        return self.files[0].header.pid

    @property
    def rank(self) -> int:
        """The last that it had: torch.distributed may be initialised after the first region."""
        return max(self.files, key=lambda file: file.period.until).header.rank or 0

    @property
    def period(self) -> Period:
        return Period(self.launch.process_began, max(file.period.until for file in self.files))


@dataclass
class Job:
    """One launch. Those that share a name are NAME#1, NAME#2 and so on."""

    name: str
    period: Period
    ranks: dict[int, JobProcess] = field(default_factory=dict)
    workers: list[JobProcess] = field(default_factory=list)

    @property
    def processes(self) -> list[JobProcess]:
        return [*self.ranks.values(), *self.workers]

    def takes(self, process: JobProcess) -> bool:
        """Launchers on several hosts may share nothing but the name, so time has to tell."""
        if process.launch.worker is not None:
            return True
        return process.rank not in self.ranks and process.period.since <= self.period.until

    def add(self, process: JobProcess) -> None:
        if process.launch.worker is None:
            self.ranks[process.rank] = process
        else:
            self.workers.append(process)
        self.period = Period(self.period.since, max(self.period.until, process.period.until))


def find_jobs(shelf: Shelf) -> list[Job]:
    """Oldest first."""
    named: dict[str, list[Job]] = defaultdict(list)
    for process in sorted(_processes(shelf), key=lambda process: process.period.since):
        name = process.files[0].header.job or "unnamed"
        launches = named[name]
        if not launches or not launches[-1].takes(process):
            launches.append(Job(name, process.period))
        launches[-1].add(process)
    for launches in named.values():
        for number, job in enumerate(launches if len(launches) > 1 else [], 1):
            job.name += f"#{number}"
    return sorted(itertools.chain(*named.values()), key=lambda job: job.period.since)


def choose_job(jobs: Sequence[Job], wanted: str) -> Job:
    """By its name, as the latest of the launches that share one, or by a part of its name."""
    for named in (
        [job for job in jobs if job.name == wanted],
        [job for job in jobs if job.name.rpartition("#")[0] == wanted],
    ):
        if named:
            return named[-1]
    found = [job for job in jobs if wanted in job.name]
    if len(found) == 1:
        return found[0]
    names = listed([job.name for job in reversed(found or jobs)])
    if found:
        raise GpumondError(f"{len(found)} jobs match --run {wanted!r}: {names}. Give more of it.")
    raise GpumondError(f"No job matches --run {wanted!r}. There are: {names or 'none'}.")


def _processes(shelf: Shelf) -> Iterable[JobProcess]:
    found: dict[object, list[JobProcess]] = defaultdict(list)
    for file in sorted(shelf.job_files(), key=lambda file: file.period.since):
        header, launch = file.header, _launch_of(file)
        if launch is None:
            shelf.skips.add(file.path, "the record of its launch is damaged.")
            continue
        holders = found[header.job, header.host, header.pid]  # containers reuse their PIDs
        if not holders or launch.process_began > holders[-1].period.until:
            holders.append(JobProcess(launch))
        holders[-1].files.append(file)
        holders[-1].gpu_memory_mib[header.gpu_index] = launch.gpu_memory_mib
    return itertools.chain(*found.values())


def _launch_of(file: LogFile) -> Launch | None:
    with contextlib.suppress(OSError, ValueError):
        for entry in itertools.islice(read_file(file.path), 1):
            return next((v for v in job_records.decode(entry) if isinstance(v, Launch)), None)
    return None

"""Joining a job's runs with those of its GPUs and hosts: all that a report is made from."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from gpumond.logs.entries import Header
from gpumond.report.load.hardware import Hardware
from gpumond.report.load.jobs import Job
from gpumond.report.load.joining import claims_on, held_until
from gpumond.report.load.ranks import Rank
from gpumond.report.load.reading import Reader
from gpumond.report.load.shelf import Shelf
from gpumond.report.load.streams import beats, cards_in
from gpumond.report.load.usage import By, Meter, Use, job_namer, user_of
from gpumond.report.load.windows import Regions, merge_into
from gpumond.report.period import Period

_LOGGED_WITHIN_S = 30.0  # after a crash, the fault that caused it
_ALIKE_SHARE = 0.01


@dataclass
class Case:
    job: Job | None = None
    ranks: list[Rank] = field(default_factory=list)
    worker_regions: Regions = field(default_factory=dict)
    gpus: list[Hardware] = field(default_factory=list)
    hosts: list[Hardware] = field(default_factory=list)
    by: By | None = None
    accounts: dict[str, Use] = field(default_factory=lambda: defaultdict(Use))
    has_other_gpus: bool = False  # logged at the time, but not known to be the job's
    command_error: str | None = None  # how the command of `gpumond run` ended, if not well

    @functools.cached_property
    def lead(self) -> Rank | None:
        """The rank that speaks for the job: the one whose steps are the shortest.

        The others' steps also hold their wait for a phase that only this rank runs.
        """
        times = {rank: rank.profile.step_ms for rank in self.ranks if rank.profile}
        limit_ms = min(times.values(), default=0.0) * (1 + _ALIKE_SHARE)
        fastest = (rank for rank, step_ms in times.items() if step_ms <= limit_ms)
        return next(fastest, None) or next(iter(self.ranks), None)

    def gpus_of(self, rank: Rank) -> list[Hardware]:
        return [gpu for gpu in self.gpus if rank.number in gpu.ranks]

    def busy_share(self, rank: Rank) -> float | None:
        """Of its training, in which kernels ran. Several GPUs may take turns, so theirs add up."""
        means = [gpu.training.mean("utilization") for gpu in self.gpus_of(rank)]
        known = [mean for mean in means if mean is not None]
        return min(sum(known) / 100, 1.0) if known else None

    def host_of(self, rank: Rank) -> Hardware | None:
        names = [rank.process.host, *(gpu.header.host for gpu in self.gpus_of(rank))]
        return next((host for host in self.hosts if host.header.host in names), None)


def load_job(
    shelf: Shelf,
    reader: Reader,
    job: Job,
    period: Period,
    command_error: str | None = None,
    *,
    traced: bool = False,
) -> Case:
    asked, period = period, period.within(job.period)
    reader.expect(file for process in job.processes for file in process.files)
    ranks = [Rank(job.ranks[number], period, traced=traced) for number in sorted(job.ranks)]
    case = Case(job, [rank.read(reader, period) for rank in ranks], command_error=command_error)
    for worker in job.workers:
        for site, stats in Rank(worker, period).read(reader, period).outside.items():
            merge_into(case.worker_regions, site, stats)
    is_cut = asked.until < job.period.until
    if not is_cut and (silent := [rank for rank in ranks if rank.ending is None]):
        period = _with_silence(shelf, reader, silent, period, asked.until)
    ended_well = not command_error and all(rank.ending and not rank.ending.error for rank in ranks)
    late_s = 0.0 if ended_well or is_cut else _LOGGED_WITHIN_S

    cards = cards_in(shelf.daemon_files(Period(period.since, period.until + late_s)))
    claims = claims_on(cards, ranks)
    hosts = {rank.process.host for rank in ranks} | {claim.card.header.host for claim in claims}
    host_cards = [c for c in cards if c.header.role == "host" and c.header.host in hosts]
    reader.expect(file for card in [*host_cards, *(c.card for c in claims)] for file in card.files)
    for claim in claims:
        gpu = _during(claim.card.header, case.lead, traced)
        for beat in beats(reader, claim.card, period, late_s=late_s):
            gpu.add(beat)
        gpu.ranks = claim.users(gpu)
        if gpu.ranks and (gpu.whole.span_s or gpu.incidents):
            case.gpus.append(gpu)
    for card in host_cards:
        case.hosts.append(host := _during(card.header, case.lead, traced))
        for beat in beats(reader, card, period):
            host.add(beat)
    case.has_other_gpus = sum(card.header.role == "gpu" for card in cards) > len(case.gpus)
    return _with_names(case)


def load_usage(
    shelf: Shelf,
    reader: Reader,
    jobs: Sequence[Job],
    period: Period,
    by: By,
    *,
    traced: bool = False,
) -> Case:
    cards = [card for card in cards_in(shelf.daemon_files(period)) if card.header.role == "gpu"]
    cards = [card for card in cards if card.header.source != "replay"] or cards
    reader.expect(file for card in cards for file in card.files)
    case = _with_names(Case(gpus=[Hardware(card.header, traced=traced) for card in cards], by=by))
    namer = job_namer(jobs) if by == "job" else user_of
    for card, gpu in zip(cards, case.gpus, strict=True):
        meter = Meter(case.accounts, card.header.host, gpu.name if by == "gpu" else namer)
        for beat in beats(reader, card, period):
            gpu.add(beat)
            meter.add(beat)
        meter.close()
    case.gpus = [gpu for gpu in case.gpus if gpu.whole.span_s or gpu.incidents]
    return case


def _with_silence(
    shelf: Shelf, reader: Reader, ranks: Sequence[Rank], period: Period, until: float
) -> Period:
    """Lengthens the job, and its ranks that never ended, while they are still on their GPUs."""
    after = Period(period.until, until)
    for claim in claims_on(cards_in(shelf.daemon_files(after)), ranks):
        seen_at = held_until(reader, claim, after)
        period = Period(period.since, max(period.until, seen_at))
    for rank in ranks if period.until > after.since else ():
        rank.period = Period(rank.period.since, period.until)
    return period


def _during(header: Header, lead: Rank | None, traced: bool) -> Hardware:
    if lead is None or lead.steps.steady_began is None:
        return Hardware(header, traced=traced)
    # Loading and compiling hold memory without work, and are no fault.
    return Hardware(header, sorted(lead.steps.spans.items), lead.steps.steady_began, traced=traced)


def _with_names(case: Case) -> Case:
    """A number alone is ambiguous among hosts, and among jobs that each saw a GPU 0."""
    if len({gpu.header.host for gpu in case.gpus} | {r.process.host for r in case.ranks}) > 1:
        for gpu in case.gpus:
            gpu.name += f" of {gpu.header.host}"
    names = [gpu.name for gpu in case.gpus]
    for gpu in case.gpus:
        if names.count(gpu.name) > 1 and gpu.header.gpu_uuid:
            gpu.name += f" ({gpu.header.gpu_uuid[:12]})"
    return case

"""Which of the logged GPUs a job has used, and for how long it held them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gpumond.report.load.hardware import HELD_FROM_MIB, Hardware
from gpumond.report.load.ranks import Rank
from gpumond.report.load.reading import Reader
from gpumond.report.load.streams import Card
from gpumond.report.period import Period

_UNWATCHED_S = 300.0  # after such a gap, a PID may be another process's


class Claim(NamedTuple):
    card: Card
    timed_by: list[Rank]
    near: list[Rank]  # on its host: they may use it without timing it, as DataParallel does

    def users(self, gpu: Hardware) -> list[int]:
        """A process that has merely opened a context on a card does not use it."""

        def is_on_it(rank: Rank) -> bool:
            tenant = gpu.whole.tenants.get(rank.process.pid or -1)
            if tenant is None:
                return False
            return not rank.gpus or tenant.busy_s > 0 or tenant.memory_mib >= HELD_FROM_MIB

        return sorted(rank.number for rank in self.timed_by or filter(is_on_it, self.near))


def claims_on(cards: Sequence[Card], ranks: Iterable[Rank]) -> list[Claim]:
    claims = [Claim(card, [], []) for card in cards if card.header.role == "gpu"]
    by_uuid, by_host = defaultdict(list), defaultdict(list)
    for claim in claims:
        by_uuid[claim.card.header.gpu_uuid].append(claim)
        by_host[claim.card.header.host].append(claim)
    for rank in ranks:
        for claim in by_host[rank.process.host]:
            claim.near.append(rank)
        for uuid in {header.gpu_uuid for header in rank.gpus.values()} - {None}:
            at_home = [c for c in by_uuid[uuid] if c.card.header.host == rank.process.host]
            for claim in at_home or by_uuid[uuid][:1]:  # a container has a host name of its own
                claim.timed_by.append(rank)
    return [claim for claim in claims if claim.timed_by or claim.near]


def held_until(reader: Reader, claim: Claim, after: Period) -> float:
    """For how long after a job's last word the daemon still saw it: one that hangs is silent."""
    pids = {rank.process.pid for rank in claim.timed_by or claim.near}
    seen_at = after.since
    for wall_time, _, sample in reader.samples(claim.card.files, after):
        if wall_time - sample.span_s - seen_at > _UNWATCHED_S:
            break
        if sample.processes is not None:
            if pids.isdisjoint(process.pid for process in sample.processes):
                break
            seen_at = wall_time
    return seen_at

"""A hang in words."""

from collections.abc import Iterator, Sequence

from gpumond.model.health.hangs import Hang, RankState, by_place
from gpumond.model.health.heartbeats import Failure, Stand
from gpumond.model.locations import Location
from gpumond.model.printing import units

_GROUPS_TOLD = 4
_SILENCES = {
    "stopped": "it is stopped, by SIGSTOP or a debugger",
    "alive": "it runs, so a call keeps the GIL",
    "dead": "it is dead",
}


def headline(hang: Hang, *, is_alone: bool = False, has_ended: bool = False) -> str:
    """One sentence without its full stop. `is_alone` for a job of one process."""
    lasted = units.duration(hang.lasted_s, rough=True)
    if hang.cause == "missing_rank":
        waiting = f"the other {_waiting(hang.others, has_ended)}".replace(" for it", "")
        return f"{ranks_named(hang.missing)} logged nothing here; for {lasted} {waiting}"
    first, is_one = hang.suspects[0], len(hang.suspects) == 1
    who = "The run" if is_alone else ranks_named([rank.rank for rank in hang.suspects])
    singular, plural = ("was", "were") if has_ended else ("has been", "have been")
    verb = singular if is_one else plural
    if hang.cause == "silent_rank":
        why = _SILENCES.get(first.process or "", "dead, stopped, or holding the GIL")
        text = f"{who} {verb} silent for {lasted} ({why})"
    elif first.has_ended:
        text = f"{who} ended{_at_step(first)}, and nothing has moved for {lasted}"
    elif hang.cause == "exception" and (failure := first.stand.handling):
        since = where(first) if first.stand.location else "unable to exit"
        text = f"{who} raised {_raised(failure)}{_at_step(first)}, and {verb} {since} for {lasted}"
    elif hang.cause == "left_loop":
        text = f"{who} left the loop{_at_step(first)}, and {verb} {where(first)} for {lasted}"
    else:
        text = f"{who} {verb} {where(first)} for {lasted}"
    if hang.before_steps:
        text += ", before the first step"
    if not hang.others:
        return text
    waiting = _waiting(hang.others, has_ended)
    if hang.cause == "collective_mismatch":
        waiting = waiting.replace(" for it", "")
    return f"{text}; the other {waiting if is_one else waiting.replace(' for it', ' for them')}"


def details(hang: Hang) -> Iterator[str]:
    """Sentences on the odd ones out, and then on where the rest stand."""
    for first in hang.suspects[:1]:
        if first.has_ended or hang.cause == "silent_rank":
            seen = f"{_at_step(first)}{_in_region(first)}"
            yield f"It was last heard from at {units.clock(first.heard_at, date=False)}{seen}."
        elif hang.cause == "exception":
            yield "Its exception has left the training loop, and has yet to end the process."
        else:
            yield from _of_stand(first)
    groups = by_place(hang.others)[::-1]
    for group in groups[:_GROUPS_TOLD]:
        who = ranks_named([rank.rank for rank in group])
        yield f"{who}: {where(group[0])}{_at_step(group[0])}."
    if more := sum(map(len, groups[_GROUPS_TOLD:])):
        yield f"{more:,} more stand elsewhere."
    if hang.missing and hang.cause != "missing_rank":
        yield f"{ranks_named(hang.missing)} logged nothing here."


def ranks_named(numbers: Sequence[int]) -> str:
    return f"Rank{'s' if numbers[1:] else ''} {units.listed(numbers, 4)}"


def in_function(location: Location) -> str:
    if location.function == "<module>":
        return f"at {location}"
    return f"in {location.function} ({location})"


def where(rank: RankState) -> str:
    stand = rank.stand
    line = f" ({stand.location})" if stand.location else ""
    if rank.waits_for_others:
        return f"in {_collective(stand)}{line}"
    if stand.wait == "gpu":
        return f"waiting for the GPU{line}"
    if stand.worker_state:
        return f"waiting for DataLoader worker {stand.worker}{line}"
    return in_function(stand.location) if stand.location else f"in {stand.call or 'a library'}"


def _raised(failure: Failure) -> str:
    return f"{failure.error} {in_function(failure.location)}" if failure.location else failure.error


def _collective(stand: Stand) -> str:
    return str(stand.collective or stand.call or "a collective")


def _waiting(others: Sequence[RankState], has_ended: bool) -> str:
    """Goes on from "the other"."""
    is_one, largest = len(others) == 1, by_place(others)[-1]
    who = "" if is_one else f"{len(others):,} "
    if not all(rank.waits_for_others for rank in others):
        return f"{who}{'stood' if has_ended else 'stands' if is_one else 'stand'} still too"
    verb = "waited" if has_ended else "waits" if is_one else "wait"
    most = "" if len(largest) == len(others) else f", {len(largest):,} of them"
    return f"{who}{verb} for it{most} in {_collective(largest[0].stand)}"


def _of_stand(rank: RankState) -> Iterator[str]:
    stand = rank.stand
    if rank.heartbeat.step is not None and stand.in_loop:
        yield f"It stands{_at_step(rank)}{_in_region(rank)}."
    if stand.worker is not None and stand.worker_state:
        why = _SILENCES.get(stand.worker_state, stand.worker_state)
        yield f"DataLoader worker {stand.worker} does not answer: {why}."
    elif stand.worker is not None:
        yield f"That line is in DataLoader worker {stand.worker}, which the loop waits for."
    if stand.call and stand.location and not rank.waits_for_others:
        yield f"The line has called {stand.call}()."
    if (pending := stand.collective) and pending.elements:
        yield f"Its {pending} is of {pending.elements:,} elements."
    if stand.handling:
        yield f"It is handling an exception: {_raised(stand.handling)}."
    if stand.gpu_drained is not None:
        yield f"Its GPU's queue {'is empty' if stand.gpu_drained else 'does not drain'}."


def _at_step(rank: RankState) -> str:
    return "" if rank.heartbeat.step is None else f" at step {rank.heartbeat.step:,}"


def _in_region(rank: RankState) -> str:
    region = rank.heartbeat.region
    return f", in '{region}'" if region and region != "step" else ""

"""What a rank logs of its own health: that it lives, where it stands still, and how it failed."""

from dataclasses import dataclass
from typing import Literal

from gpumond.model.locations import Location

Wait = Literal["loader", "collective", "rendezvous", "gpu"]
ProcessState = Literal["alive", "stopped", "dead"]
FailureReason = Literal["peer", "timeout"]

LONGEST_BEAT_S = 5.0


def beat_interval_s(hang_after_s: float | None) -> float:
    """The time from one heartbeat to the next."""
    return LONGEST_BEAT_S if hang_after_s is None else min(LONGEST_BEAT_S, hang_after_s / 4)


@dataclass(frozen=True)
class Collective:
    """An entry of torch's Flight Recorder."""

    name: str  # such as "all_reduce"
    number: int  # counts within its process group, alike on all ranks
    group: str
    elements: int = 0
    is_done: bool = False
    ranks: int = 0  # that take part; 0 where that is not known

    def __str__(self) -> str:
        return f"{self.name} {self.number:,}"


@dataclass(frozen=True)
class Failure:
    """An exception, mostly the one that ended a process."""

    error: str  # as in `Ending`
    message: str | None = None  # its first line
    step: int | None = None
    region: str | None = None
    location: Location | None = None
    worker: int | None = None  # the DataLoader worker that raised it
    reason: FailureReason | None = None  # where another rank may be behind it
    oom_kill_ago_s: float | None = None  # since the host's OOM killer last struck
    worker_died: str | None = None  # a DataLoader worker's signal in words, or "exited"


@dataclass(frozen=True)
class Stand:
    """Where a rank stands that has made no progress for a while."""

    location: Location | None = None  # the user's innermost line; in `worker` if that is set
    call: str | None = None  # the library function that this line has called
    wait: Wait | None = None
    in_loop: bool = False  # its training loop
    is_idle: bool = False  # nothing says that it should be moving
    collective: Collective | None = None  # the oldest that is not done
    is_unusual: bool = False  # none of its recent collectives was like that one
    gpu_drained: bool | None = None
    worker: int | None = None  # the DataLoader worker that holds it up
    worker_state: ProcessState | None = None  # of one that does not answer
    handling: Failure | None = None  # an exception that is under way, without its message


@dataclass(frozen=True)
class Pace:
    """Of the latest point that had training steps."""

    step_ms: float
    data_ms: float | None = None  # of each step
    per_second: tuple[tuple[str, float], ...] = ()


@dataclass(frozen=True)
class Heartbeat:
    """All that a live view needs, so that the end of a rank's file is enough to read."""

    step: int | None = None
    region: str | None = None
    quiet_s: float = 0.0  # since the last progress, without the time for which it was suspended
    hang_after_s: float | None = None  # None if that is off
    pace: Pace | None = None
    stand: Stand | None = None

    @property
    def is_overdue(self) -> bool:
        return self.hang_after_s is not None and self.quiet_s >= self.hang_after_s


@dataclass(frozen=True)
class Stack:
    """Of a thread, or of a DataLoader worker. A worker that did not answer has no frames."""

    name: str
    frames: tuple[Location, ...] = ()  # innermost first


@dataclass(frozen=True)
class Stacks:
    """Logged once, when `hang_after` has passed without progress."""

    threads: tuple[Stack, ...] = ()  # the one that trains comes first
    workers: tuple[Stack, ...] = ()
    collectives: tuple[Collective, ...] = ()
    gpu_drained: bool | None = None
    siblings: tuple[tuple[int, ProcessState], ...] = ()  # the PIDs that have the same parent


@dataclass(frozen=True)
class HangEnded:
    """Progress has come back after `Stacks`."""

    lasted_s: float


@dataclass(frozen=True)
class Exits:
    """How a launcher's processes ended, where that was not well."""

    statuses: tuple[tuple[int, int], ...]  # a PID, and its status or its signal negated
    oom_kill_ago_s: float | None = None
    ranks: tuple[int, ...] = ()  # of those processes, where the launcher knows them


Vital = Heartbeat | Stacks | HangEnded | Failure | Exits

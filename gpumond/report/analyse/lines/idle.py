"""The account of a step by line: where the host stood while the GPU had nothing to do.

Without a GPU, the idle time is that outside forward, backward and the optimizer.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from gpumond.model.locations import Location
from gpumond.model.probes import LOADING, Stack, Stacks
from gpumond.report.analyse.lines.causes import (
    IN_MODEL,
    Blocking,
    blocking_of,
    call_of,
    is_launching,
    waits_at_least,
)
from gpumond.report.analyse.probe_log import busiest_line, ms_of
from gpumond.report.analyse.steps.profile import StepProfile

FEWEST_SAMPLES = 20
LINE_SHARE = 0.05
LINE_SHARE_ON_CPU = 0.10

_ONE_CALL_SHARE = 0.7
_NEIGHBOURING_LINES = 3
_TORCH_AT_WORK = ("torch.nn.", "torch.amp.", "torch.autograd.")

Sort = Literal["data", "waiting", "launching", "host"]


@dataclass(eq=False)
class Spot:
    """Samples that belong together, such as those of a line. Times are per step."""

    stacks: Stacks = field(default_factory=dict)
    blocking: Blocking | None = None
    ms: float = 0.0
    idle_ms: float = 0.0

    @property
    def hidden_ms(self) -> float:
        """In which the GPU worked. A call that blocks spends it waiting."""
        return self.ms - self.idle_ms

    @property
    def samples(self) -> int:
        return sum(time.samples for time in self.stacks.values())

    @property
    def location(self) -> Location | None:
        return busiest_line(self.stacks)

    @property
    def usual(self) -> Stack:
        """The commonest stack at its location."""
        location = self.location
        there = (stack for stack in self.stacks if stack.location == location)
        return max(there, key=lambda stack: self.stacks[stack].ms)

    @property
    def call(self) -> str:
        """What its line calls, if one call has most of its time."""
        name = call_of(self.usual)
        calling = {stack: time for stack, time in self.stacks.items() if call_of(stack) == name}
        return name if ms_of(calling) >= _ONE_CALL_SHARE * ms_of(self.stacks) else ""


class LineAccount:
    """All of a mean step: waits for data and for other ranks, launching, and the rest by spot."""

    def __init__(self, stacks: Stacks, profile: StepProfile, *, has_peers: bool) -> None:
        self.on_gpu = profile.step.on_gpu
        self.step_ms = profile.step_ms
        self.least_ms = (LINE_SHARE if self.on_gpu else LINE_SHARE_ON_CPU) * self.step_ms
        self._roles = {
            inner.path: part.site.role
            for part in profile.parts[1:]
            for inner in part.walk()
            if part.site.role != "other"
        }
        self._has_peers = has_peers
        self.stacks = {s: t for s, t in stacks.items() if self.tells_of_idling(s) and t.ms > 0}
        self._ms_per_step = self.step_ms / (ms_of(self.stacks) or 1.0)
        self.whole = self.spot(self.stacks)
        by_sort: dict[Sort, list[Stack]] = defaultdict(list)
        blocked = self._blocked()
        for stack in self.stacks.keys() - {stack for spot in blocked for stack in spot.stacks}:
            by_sort[self._sort_of(stack)].append(stack)
        self.data = self.spot(by_sort["data"])
        self.waiting = self.spot(by_sort["waiting"])
        self.launching = self.spot(by_sort["launching"])
        self.blocked = blocked
        self.host = self._by_statement(by_sort["host"])

    @classmethod
    def of(cls, stacks: Stacks, profile: StepProfile, *, has_peers: bool) -> "LineAccount | None":
        account = cls(stacks, profile, has_peers=has_peers)
        is_whole = ms_of(account.stacks) > ms_of(stacks) / 2
        return account if is_whole and account.whole.samples >= FEWEST_SAMPLES else None

    def tells_of_idling(self, stack: Stack) -> bool:
        return stack.is_queue_empty is not None or not self.on_gpu

    def is_idle(self, stack: Stack) -> bool:
        if self.on_gpu:
            return bool(stack.is_queue_empty)
        is_hook = stack.activity == "other" and any(f.function.startswith("on_") for f in stack.own)
        is_work = not is_hook and any(
            r in IN_MODEL for r in (stack.activity, self._roles.get(stack.region))
        )
        is_torch = stack.innermost.startswith(_TORCH_AT_WORK) and stack.activity == "other"
        return stack.activity in LOADING or not (is_work or is_torch or is_launching(stack))

    @property
    def unseen_forward_ms(self) -> float:
        """A model that is no Module shows only its backward pass. Its forward may take as long."""
        activities = {stack.activity for stack in self.stacks} | set(self._roles.values())
        if self.on_gpu or "forward" in activities:
            return 0.0
        return self.spot(stack for stack in self.stacks if stack.activity == "backward").ms

    def spot(self, stacks: Iterable[Stack], blocking: Blocking | None = None) -> Spot:
        spot = Spot({stack: self.stacks[stack] for stack in sorted(stacks, key=repr)}, blocking)
        for stack, time in spot.stacks.items():
            spot.ms += time.ms * self._ms_per_step
            spot.idle_ms += time.ms * self._ms_per_step * self.is_idle(stack)
        return spot

    def region_of(self, spot: Spot) -> str | None:
        """A step that the budget passed over has no open regions, but the stack tells."""
        usual = spot.usual
        activity = "data" if usual.activity in LOADING else usual.activity
        if usual.region not in self._roles and activity in self._roles:
            return activity
        return usual.region or None

    def _sort_of(self, stack: Stack) -> Sort:
        role = self._roles.get(stack.region)
        if stack.activity in LOADING or role == "data":
            return "data"
        if stack.activity == "compile" or (
            self._has_peers and "collective" in (stack.activity, role)
        ):
            return "waiting"
        return "launching" if is_launching(stack) or not (stack.own or stack.library) else "host"

    def _blocked(self) -> list[Spot]:
        """The lines that wait for the GPU."""
        groups: dict[tuple[Blocking, object], list[Stack]] = defaultdict(list)
        for stack in self.stacks if self.on_gpu else ():
            if (blocking := blocking_of(stack)) and self._sort_of(stack) in ("host", "launching"):
                groups[
                    blocking,
                    (stack.location, stack.library, stack.call if not stack.library else ""),
                ].append(stack)
        spots = [self.spot(stacks, blocking) for (blocking, _), stacks in groups.items()]
        return [s for s in spots if s.hidden_ms >= waits_at_least(s.usual) * s.ms - 1e-9]

    def _by_statement(self, stacks: list[Stack]) -> list[Spot]:
        """By the line at which a stack leaves the way to the model, with that line's neighbours.

        So a function's lines count together, for the statement that called it.
        """
        to_model = {line for stack in self.launching.stacks for line in stack.own}
        by_line: dict[tuple[str, str, int], list[Stack]] = defaultdict(list)
        for stack in stacks:
            line = next((line for line in reversed(stack.own) if line not in to_model), None)
            key = (
                (line.file, line.function, line.line)
                if line
                else (str(stack.own), stack.innermost, 0)
            )
            by_line[key].append(stack)
        spots: list[Spot] = []
        by_size = sorted(by_line, key=lambda key: (-self.spot(by_line[key]).idle_ms, key))
        for file, function, number in by_size:
            near = range(number - _NEIGHBOURING_LINES, number + _NEIGHBOURING_LINES + 1)
            if (file, function, number) in by_line:
                group = [s for n in near for s in by_line.pop((file, function, n), ())]
                spots += self._apart(group)
        return spots

    def _apart(self, stacks: list[Stack]) -> list[Spot]:
        """Where several of their lines are findings by themselves, each is a spot of its own."""
        by_line: dict[str, list[Stack]] = defaultdict(list)
        for stack in stacks:
            by_line[str(stack.location)].append(stack)
        large = [each for each in by_line.values() if self.spot(each).idle_ms >= self.least_ms]
        if len(large) < 2:
            return [self.spot(stacks)]
        rest = [stack for each in by_line.values() if each not in large for stack in each]
        return [self.spot(each) for each in [*large, rest] if each]

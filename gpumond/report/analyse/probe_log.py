"""The sums of what a rank's probes found, apart from its steps."""

from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field

from gpumond.model.locations import Location
from gpumond.model.probes import Compile, Loader, Probed, Resources, Setup, Stacks, add_time, folded
from gpumond.report.read.sources import Sources

_STACKS_KEPT = 512
_COMPILES_KEPT = 1024
_GOOD_PART = 0.08


def add_stacks(total: Stacks, stacks: Stacks) -> None:
    """In bounded memory."""
    for stack, time in stacks.items():
        add_time(total, stack, time)
    if len(total) > 2 * _STACKS_KEPT:
        kept = folded(total, _STACKS_KEPT)
        total.clear()
        total.update(kept)


@dataclass
class ProbeLog:
    setup: Setup | None = None
    resources: Resources | None = None  # the latest
    start_up: Stacks = field(default_factory=dict)
    outside: Stacks = field(default_factory=dict)
    workers: Stacks = field(default_factory=dict)  # at work, while the loop waited
    idle_workers_ms: float = 0.0
    compiles: deque[Compile] = field(default_factory=lambda: deque(maxlen=_COMPILES_KEPT))
    compile_ms: float = 0.0
    compiled_at: Stacks = field(default_factory=dict)  # the samples that met the compiler
    sources: Sources = field(default_factory=Sources)

    @property
    def loader(self) -> Loader | None:
        return self.setup.loader if self.setup else None

    @property
    def workers_restart(self) -> bool | None:
        return self.setup.workers_restart if self.setup else None

    def for_other_steps(self) -> "ProbeLog":
        """What still holds when training replaces what was timed before it."""
        return ProbeLog(start_up=self.start_up, sources=self.sources)

    def add(self, probed: Probed) -> None:
        self.setup = probed.setup or self.setup
        self.resources = probed.resources or self.resources
        self.compiles += probed.compiles
        self.compile_ms += sum(each.ms for each in probed.compiles)
        for file, digest in probed.digests.items():
            self.sources.add(file, digest)
        stacks = probed.stacks.items()
        add_stacks(self.start_up, {s: time for s, time in stacks if s.scope == "start"})
        add_stacks(self.outside, {s: time for s, time in stacks if s.scope == "outside"})
        workers = {s: time for s, time in stacks if s.scope == "worker"}
        add_stacks(self.workers, {s: time for s, time in workers.items() if s.activity == "data"})
        self.idle_workers_ms += sum(time.ms for s, time in workers.items() if s.activity != "data")
        add_stacks(self.compiled_at, {s: time for s, time in stacks if s.activity == "compile"})


def ms_of(stacks: Stacks) -> float:
    return sum(time.ms for time in stacks.values())


def busiest_line(stacks: Stacks) -> Location | None:
    """The user's line that has the most time. Beneath it may be any number of calls."""
    return next((line for line, _ in _by_line(stacks).most_common(1)), None)


def other_lines(stacks: Stacks) -> list[str]:
    """Those that have a good part of the time besides, the busiest first."""
    least_us = _GOOD_PART * ms_of(stacks) * 1e3
    names = [str(line) for line, us in _by_line(stacks).most_common() if us >= least_us]
    return [name for name in dict.fromkeys(names) if name != str(busiest_line(stacks))]


def callers_of(line: Location | None, stacks: Stacks, least_ms: float = 0.0) -> list[str]:
    """The user's lines from which this one is reached for that long, the busiest first."""
    by_caller: dict[str, float] = defaultdict(float)
    for stack, time in stacks.items():
        above = [str(each) for each in stack.own if str(each) != str(line)]
        if stack.location == line and above:
            by_caller[above[0]] += time.ms
    return [caller for caller, ms in Counter(by_caller).most_common() if ms >= least_ms]


def _by_line(stacks: Stacks) -> Counter[Location]:
    """In microseconds."""
    by_line: Counter[Location] = Counter()
    for stack, time in stacks.items():
        if stack.location:
            by_line[stack.location] += round(time.ms * 1e3)
    return by_line
